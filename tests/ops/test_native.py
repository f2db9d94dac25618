"""What the kernels promise beyond the result: in place, reproducible, and 64-bit."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks.models import TASKS
from custom_ops.builder.compiler import compile_units
from custom_ops.builder.cpu import cpu_units
from tests.helpers import finish, operations, run_code, start_python, stepper

EVERYTHING = {"weight_decay": 0.1, "global_clipnorm": 1.0, "use_ema": True, "skip_nonfinite": True}
OPTIMIZERS = [fo.FusedSGD, fo.FusedAdamW, fo.FusedLAMB, fo.FusedLARS]

DIGEST = """
import hashlib, sys, numpy as np, tensorflow as tf, tf_fusedopt as fo
from tf_fusedopt._backends import library
tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
random, digest = np.random.default_rng(0), hashlib.sha256()
kinds = [(700001, "float32"), (13, "float32"), (70003, "float16"), (70005, "bfloat16")]
rules = [(cls, "float32") for cls in (fo.FusedAdamW, fo.FusedLAMB, fo.FusedLARS)]
for cls, state_dtype in (*rules, (fo.FusedAdamW, "bfloat16"), (fo.FusedAdamW, "int8")):
    def sample(size, dtype):
        spread = 10.0 ** random.integers(-42, 3, size)  # Down to denormals.
        return tf.constant(random.normal(size=size) * spread, dtype)
    weights = [tf.Variable(sample(*kind)) for kind in kinds]
    options = {"state_dtype": state_dtype, "implementation": "native"}
    optimizer = cls(global_clipnorm=1.0, regularizer="l1", **options)
    for jit_compile in (False, True):
        gradients = [sample(*kind) for kind in kinds]
        tf.function(optimizer.apply, jit_compile=jit_compile)(gradients, weights)
    for value in (*weights, *optimizer.variables, optimizer.grad_norm):
        digest.update(value.numpy().tobytes())
print(library.load().instruction_set, digest.hexdigest())
"""


@pytest.mark.long
def test_any_thread_count_and_instruction_set_gives_the_same_bits():
    runs = [
        start_python("-c", DIGEST, threads, TF_FUSEDOPT_MAX_ISA=cap)
        for threads, cap in ((1, "baseline"), (3, "avx2"), (8, "avx512"))
    ]
    chosen, digests = zip(*(finish(run).split() for run in runs), strict=True)
    assert len(set(digests)) == 1
    cpu = Path("/proc/cpuinfo").read_text().split()
    with_avx2 = "avx2" if "avx2" in cpu else "baseline"
    assert chosen == ("baseline", with_avx2, "avx512" if "avx512f" in cpu else with_avx2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 has several instruction sets")
def test_no_function_is_shared_between_instruction_sets():
    """The linker would keep one copy, and perhaps the one that this CPU cannot run."""
    for compiled in compile_units(unit for unit in cpu_units() if unit.source == "cpu/kernels.cc"):
        listed = subprocess.check_output(["nm", "-C", "-g", "--defined-only", compiled], text=True)
        assert re.fullmatch(r"\w+ T fusedopt::cpu::\w+Kernels\(int\)\n", listed)


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_a_step_is_one_op_for_all_variables(cls):
    def ops_for(count):
        weights = [tf.Variable(tf.ones(3)) for _ in range(count)]
        step = tf.function(lambda gradients: optimizer.apply(gradients, weights))
        optimizer = cls(**EVERYTHING)
        ops = operations(step, [tf.ones(3)] * count)
        return sorted(op for op in ops if op != "Placeholder")

    assert ops_for(2) == ops_for(20)
    assert ops_for(2).count("FusedOptUpdate") == 1


@pytest.mark.sweep(5)
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_xla_copies_no_large_variable(cls, window):
    weights = [tf.Variable(tf.ones([301, 307], dtype)) for dtype in (tf.float32, tf.bfloat16)]
    for weight in weights:
        weight.regularizer = tf.keras.regularizers.L2()
    optimizer = cls(gradient_accumulation_steps=window, **EVERYTHING)

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            hidden = tf.tanh(x @ weights[0]) @ tf.cast(tf.transpose(weights[1]), tf.float32)
            loss = tf.reduce_sum(hidden**2) + weights[0].regularizer(weights[0])
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    hlo = step.experimental_get_compiler_ir(tf.ones([8, 301]))(stage="optimized_hlo")
    assert hlo.count('custom_call_target="tf_fusedopt_step"') == (2 if window else 1)
    entry = hlo[hlo.index("ENTRY") :]
    assert not re.findall(r"\[(301,307|\d+,32)\]\S* copy\(", entry)  # The second is an arena.


def address_of(variable):
    return np.from_dlpack(variable.value()).ctypes.data


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_variables_stay_where_they_are(cls, mode):
    # Too large for an arena, which can be read by way of a copy only.
    weight, optimizer = tf.Variable(tf.ones(2**20)), cls(**EVERYTHING)
    step = stepper(optimizer, [weight], mode)
    step(tf.ones(2**20))
    watched = [weight, *(slot.value for slot in optimizer.variables[2:])]
    before = [address_of(variable) for variable in watched]
    step(tf.ones(2**20))
    assert [address_of(variable) for variable in watched] == before


@pytest.mark.sweep("CNN")
@pytest.mark.parametrize("task", ["CNN", "Transformer"])
def test_no_read_of_a_weight_outlives_the_backward_pass(task):
    """The update would have to copy that weight, which moves it."""
    model, inputs, labels, *_ = TASKS[task]()
    model.compile(fo.FusedAdam(), "sparse_categorical_crossentropy", jit_compile=False)
    # A table that has been gathered from is copied by every read, this test's too.
    weights = [each.value for each in model.trainable_weights if each.name != "embeddings"]
    addresses = set()
    for _ in range(5):
        model.train_on_batch(inputs, labels)
        addresses.add(tuple(map(address_of, weights)))
    assert len(addresses) == 1


@pytest.mark.long
def test_a_step_allocates_nothing_that_grows_with_the_weights():
    run_code("""
        import resource, tensorflow as tf, tf_fusedopt as fo
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        size = 50_000_000
        weight, gradient = tf.Variable(tf.ones(size)), tf.ones(size)
        weight.sparse_read([0])  # Switches on copy-on-read, in which TensorFlow's ops copy.
        optimizer = fo.FusedLAMB(global_clipnorm=1.0, regularizer="l2")
        optimizer.build([weight])
        ballast = [tf.ones(size) for _ in range(2)]  # So that the peak is now.
        before = peak()
        optimizer.apply([gradient], [weight])
        tf.function(optimizer.apply)([gradient], [weight])
        assert peak() - before < size, peak() - before
    """)


@pytest.mark.long
def test_more_than_two_to_the_31_elements():
    available = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1])
    if available < 12 << 20:
        pytest.skip("Needs 12 GB of memory")
    # A sparse gradient under decay visits every element, and needs no second 8 GB.
    run_code("""
        import tensorflow as tf, tf_fusedopt as fo
        count = 2**21 + 1
        table = tf.Variable(tf.ones([count, 1024]))
        gradient = tf.IndexedSlices(tf.ones([1, 1024]), tf.constant([count - 1]))
        fo.FusedSGD(0.5, weight_decay=0.5, implementation="native").apply([gradient], [table])
        values = table.value()
        corners = tf.gather(values, [0, count - 2, count - 1]).numpy()
        assert [set(row) for row in corners] == [{0.75}, {0.75}, {0.25}], corners
        assert float(tf.reduce_max(values)) == 0.75
    """)


def test_automatic_clustering_keeps_the_order_and_copies_no_state():
    run_code(
        """
        import numpy as np, tensorflow as tf, tf_fusedopt as fo
        weight, optimizer = tf.Variable(tf.ones(2**20)), fo.FusedSGD(0.5, momentum=0.5)
        @tf.function
        def two_steps():
            for _ in range(2):
                optimizer.apply([tf.sqrt(tf.square(weight * 2.0)) / 2 + 1.0], [weight])
            return tf.reduce_max(weight * 3.0 + 1.0)
        @tf.function
        def momentum():
            with tf.xla.experimental.jit_scope(False):  # In a cluster, the read would be a copy.
                return optimizer.variables[2].value.value()
        w, v, addresses = 1.0, 0.0, []
        for _ in range(4):
            for _ in range(2):
                v = 0.5 * v - 0.5 * (abs(w) + 1)
                w += v
            assert abs(float(two_steps()) / (w * 3 + 1) - 1) < 1e-5
            addresses.append(np.from_dlpack(momentum()).ctypes.data)
        assert len(set(addresses)) == 1, addresses
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1",
    )
