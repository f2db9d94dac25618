"""Which optimizers of a model are found, and how one is replaced."""

import collections

import keras

import tf_fusedopt as fo
from tf_fusedopt._keras import model_optimizers

Pair = collections.namedtuple("Pair", "generator critic")


class WithOwnStep(keras.Model):
    def train_step(self, data):
        return {}


def test_a_key_named_optimizer_is_not_taken_for_the_compiled_one():
    model = WithOwnStep()
    model.compile()
    model.parts = {"optimizer": fo.FusedSGD(), "critic": fo.FusedSGD()}
    assert set(model_optimizers.stepped_by_fit(model)) == {"parts.optimizer", "parts.critic"}


def test_a_namedtuple_keeps_its_fields_when_an_optimizer_is_replaced():
    model, critic, new = WithOwnStep(), fo.FusedSGD(), fo.FusedAdam()
    model.parts = Pair(fo.FusedSGD(), critic)
    next(model_optimizers.attributes_in(model)).replace(new)
    assert (model.parts.generator, model.parts.critic) == (new, critic)
