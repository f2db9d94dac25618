"""Training that goes on when ranks die or join, under `horovodrun --host-discovery-script`.

Example:
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    callbacks = [
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=10),
    ]

    @hvd.elastic.run
    def train(state):
        model.fit(shard(), initial_epoch=state.epoch, epochs=10, callbacks=callbacks)

    train(state)
"""

from horovod.common.elastic import ObjectState
from horovod.common.exceptions import HorovodInternalError

from tf_fusedopt.horovod._elastic_run import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
    run,
)
from tf_fusedopt.horovod._elastic_state import KerasState, TensorFlowState

TensorFlowKerasState = KerasState

__all__ = [
    "CommitStateCallback",
    "HorovodInternalError",
    "KerasState",
    "ObjectState",
    "TensorFlowKerasState",
    "TensorFlowState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
