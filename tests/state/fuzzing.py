"""Changes the records in saved files at random, keeps their checksums right, and loads them.

For a long run: `python -m tests.state.fuzzing <cases for each route>`.
"""

import contextlib
import copy
import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import h5py
import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import snapshot
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint, save_checkpoint

ROUTES = ("weights.h5", "keras", "checkpoint", "manifest")
OPTIMIZERS = (
    lambda: fo.FusedAdam(state_dtype="int8", master_weights="remainder", use_ema=True),
    lambda: fo.FusedLAMB(shard_state=True, state_dtype="bfloat16", gradient_accumulation_steps=2),
    lambda: fo.FusedSGD(0.1, 0.9, exchange=fo.LocalUpdates(2)),
    lambda: fo.FusedScheduleFreeAdamW(),
)
_ODD = (
    *(None, True, False, 0, 1, 2, 3, -1, 7, 1000, 10**9, 10**12, 10**30, 0.5, float("nan")),
    *("", "x", "assigned", "groups", "iteration", "master", "remainder", "signed_bytes"),
    *("bfloat16", "int32 ()", "float64 (3,)", "float32 a piece", "string ()", "9" * 5000),
    *([], [0], [None], [[]], [2, 0, 128], [0, 0, 0], ["groups", None], {}, {"0": "bfloat16"}),
)
_SECONDS, _BYTES = 1, 1 << 30
_BESIDE = "optimizer/fused_state/vars"


def _places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from _places_in(item)


def changed_record(data, chance):
    if chance.random() < 0.05:
        cut = chance.randrange(len(data))
        flipped = data[:cut] + bytes([chance.randrange(256)]) + data[cut + 1 :]
        return chance.choice([data[:cut], flipped, b"[" * 10**5, b"null", b"9" * 5000])
    record = json.loads(data)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        # Each field is as likely as another, however much it holds.
        name = chance.choice(list(record))
        inside = list(_places_in(record[name])) if isinstance(record[name], dict | list) else []
        holder, key = chance.choice(inside) if inside and chance.random() < 0.8 else (record, name)
        way = chance.random()
        if way < 0.15:
            del holder[key]
        elif way < 0.4:
            other, other_key = chance.choice(inside or list(_places_in(record)))
            holder[key] = copy.deepcopy(other[other_key])
        elif way < 0.5 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        elif way < 0.5:
            holder[chance.choice(["0", "1", "assigned", "optimizer_2", "weight_0"])] = holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(_ODD))
    return json.dumps(record).encode()


def changed_array(array, chance):
    zeros = np.zeros(array.shape)
    return chance.choice(
        [
            *(zeros[None], zeros[..., None], zeros.ravel()[1:], np.zeros(()), np.zeros((0, 2))),
            *(zeros.astype(each) for each in ("S3", "complex64", "uint8", "int16", ">f4", "g")),
        ]
    )


def rewrite(path, change_header=None, change_array=None):
    """`change_array(keys)` gives a key of the named state, and a function of its array."""

    def put(key, value):
        del beside[key]
        beside[key] = value
        checksums[key] = zlib.crc32(value.tobytes())

    with h5py.File(path, "r+") as file:
        beside = file[_BESIDE]
        checksums = json.loads(beside["checksums"][()].tobytes())
        if change_header:
            put("header", np.frombuffer(change_header(beside["header"][()].tobytes()), np.uint8))
        if change_array:
            key, change = change_array(sorted(beside.keys() - {"header", "checksums"}))
            put(key, change(beside[key]))
        put("checksums", np.frombuffer(json.dumps(checksums).encode(), np.uint8))


def _change_weights_file(path, chance):
    if chance.random() < 0.8:
        rewrite(path, lambda data: changed_record(data, chance))
    else:
        rewrite(path, None, lambda keys: (chance.choice(keys), lambda a: changed_array(a, chance)))


def compiled(kind, is_built=True, seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(64, dtype="bfloat16"), keras.layers.Dense(3, use_bias=False)]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = OPTIMIZERS[kind]()
    optimizer.add_group(var_names="bias", learning_rate_scale=0.5)
    model.compile(optimizer, "mse")
    if is_built:
        optimizer.build(model.trainable_weights)
    return model


class Route:
    """One saved run, and one model into which changed copies of it are loaded."""

    def __init__(self, route, kind, folder):
        self._route, self._kind = route, kind
        self._source, self._path = folder / f"source.{route}", folder / f"changed.{route}"
        source, self.model = compiled(kind), compiled(kind, seed=1)
        source.optimizer.weight_decay = 0.01
        for _ in range(3):
            source.optimizer.apply([tf.ones(each.shape, each.dtype) for each in source.weights])
        self._start = snapshot(self.model.weights)
        if route == "checkpoint":
            reader = tf.train.load_checkpoint(tf.train.Checkpoint(source).write(str(self._source)))
            self._tensors = {k: reader.get_tensor(k) for k in reader.get_variable_to_dtype_map()}
        elif route == "manifest":
            save_checkpoint(source, self._path)
            (self._manifest,) = self._path.glob("*/manifest.json")
            self._original = self._manifest.read_bytes()
        elif route == "keras":
            source.save(self._source)
        else:
            source.save_weights(self._source)

    def write(self, chance):
        if self._route == "checkpoint":
            (key,) = (each for each in self._tensors if "header" in each)
            tensors = self._tensors | {key: changed_record(self._tensors[key], chance)}
            tf.raw_ops.SaveV2(
                prefix=str(self._path),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(map(tf.constant, tensors.values())),
            )
        elif self._route == "manifest":
            self._manifest.write_bytes(changed_record(self._original, chance))
        elif self._route == "keras":
            with zipfile.ZipFile(self._source) as source, zipfile.ZipFile(self._path, "w") as new:
                weights = source.extract("model.weights.h5", self._path.parent)
                _change_weights_file(weights, chance)
                new.write(weights, "model.weights.h5")
                for name in ("config.json", "metadata.json"):
                    new.writestr(name, source.read(name))
        else:
            _change_weights_file(shutil.copy(self._source, self._path), chance)

    def _load(self, model, is_whole_model):
        if self._route == "checkpoint":
            tf.train.Checkpoint(model).read(str(self._path)).expect_partial()
        elif self._route == "manifest":
            restore_checkpoint(model, self._path)
        elif self._route == "keras" and is_whole_model:
            keras.saving.load_model(self._path)
        else:
            model.load_weights(self._path)

    def outcome(self, chance):
        """'loaded', 'skipped' or 'refused'. Anything else raises."""
        is_built, is_whole_model = chance.random() < 0.9, chance.random() < 0.1
        model = self.model if is_built else compiled(self._kind, is_built=False)
        model.set_weights(self._start)
        # A master of remainders is read through its weight, so only its bits can be compared.
        state = _stored_state(model.optimizer)
        with warnings.catch_warnings(record=True) as caught, capped():
            warnings.simplefilter("always")
            try:
                self._load(model, is_whole_model)
            except (ValueError, OSError) as error:
                if not any(each in str(error) for each in _CLEAR):
                    raise
                assert _bits(snapshot(model.weights)) == _bits(self._start), error
                assert not is_built or _stored_state(model.optimizer) == state, error
                return "refused"
        if any("Skipping the saved state" in str(each.message) for each in caught):
            return "skipped"
        if not is_built:  # What has waited is used now, or found not to fit.
            with warnings.catch_warnings(), capped():
                warnings.simplefilter("ignore")
                model.optimizer._engine.restore.settle(resumes=True)
                try:
                    model.optimizer.build(model.trainable_weights)
                except ValueError as error:
                    if "does not fit" not in str(error):
                        raise
                    return "refused at the build"
        return "loaded"


_CLEAR = (
    *("is damaged", "Upgrade tf_fusedopt", "does not fit", "is of another model", "is missing"),
    *("another variable's moments", "is not the file that", "separate directories"),
    *("outside the model", "before the first step"),
)


def _bits(arrays):
    return [each.tobytes() for each in arrays]


def _stored_state(optimizer):
    return _bits(each.read() for each in optimizer._engine.restore.state_dict().tensors.values())


class TooSlow(BaseException):
    """Keras would catch an `Exception`."""


@contextlib.contextmanager
def capped():
    def give_up(*_):
        raise TooSlow

    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    handler = signal.signal(signal.SIGVTALRM, give_up)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + _BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)  # Of CPU time, as the machine may be busy.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGVTALRM, handler)


def run(route, kind, seeds, folder):
    """The count of each outcome, and the faults by their seeds."""
    saved, counts, faults = Route(route, kind, folder), Counter(), {}
    for seed in seeds:
        chance = random.Random(f"{route} {kind} {seed}")
        saved.write(chance)
        try:
            counts[saved.outcome(chance)] += 1
        except (Exception, TooSlow) as error:
            faults[seed] = f"{type(error).__name__}: {str(error)[:300]}"
    return counts, faults


def main(cases):
    for route in ROUTES:
        total = Counter()
        for kind in range(len(OPTIMIZERS)):
            with tempfile.TemporaryDirectory() as folder:
                counts, faults = run(route, kind, range(cases // len(OPTIMIZERS)), Path(folder))
            total += counts + Counter(faults=len(faults))
            for seed, fault in faults.items():
                print(f"{route}, optimizer {kind}, seed {seed}: {fault!r}")
        print(route, dict(total), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
