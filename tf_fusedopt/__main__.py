"""The command line: `python -m tf_fusedopt`."""

from __future__ import annotations

import argparse
import sys

from tf_fusedopt._commands import check, compare, install_horovod
from tf_fusedopt._commands.workloads import WorkloadError


def main(arguments: list[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(prog="python -m tf_fusedopt")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="describe the installation, and test it on every device")
    purpose = "train a model with Keras's AdamW and with our optimizers, and print a table"
    compare.add_arguments(commands.add_parser("compare", help=purpose, description=purpose))
    horovod = commands.add_parser("install-horovod", help="build Horovod for this TensorFlow")
    horovod.add_argument(
        "--backend",
        choices=list(install_horovod.BACKENDS),
        help="by default nccl on a machine with GPUs, if it can be built, and otherwise gloo",
    )
    options = parser.parse_args(arguments)
    try:
        if options.command == "check":
            return 0 if check.check() else 1
        if options.command == "compare":
            return 0 if compare.compare(options) else 1
        install_horovod.install(options.backend)
    except (WorkloadError, install_horovod.InstallError) as error:
        return str(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
