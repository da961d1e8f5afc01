"""The `gpukde` command."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

import gpukde
from gpukde.backend import registry

_PACKAGES = ("numpy", "scipy", "numba", "llvmlite", "cupy-cuda12x", "cupy-cuda13x", "cupy", "numba-cuda")


def _info(arguments: argparse.Namespace) -> int:
    print(f"gpukde {gpukde.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {found.version}" for name in _PACKAGES for found in metadata.distributions(name=name)))
    driver = registry.driver_version()
    print("NVIDIA driver:", "none" if driver is None else f"for CUDA {driver}")
    for name, status in gpukde.backends().items():
        print(f"{name:<11} {'works' if status else 'no':<6} {status.detail}")
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    from gpukde.edges.demo import demo

    return 0 if demo(arguments.points, arguments.backend, arguments.output) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpukde", description=gpukde.__doc__)
    parser.add_argument("--version", action="version", version=f"gpukde {gpukde.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo = commands.add_parser("demo", help="a million points on the best back end, checked, timed and drawn")
    demo.add_argument("-n", "--points", type=int, default=1_000_000, help="how many points (default: a million)")
    demo.add_argument("--backend", choices=("auto", *registry.NAMES), help="default: a GPU if one works")
    demo.add_argument("-o", "--output", default="gpukde-demo.png", help="the picture (default: gpukde-demo.png)")
    demo.set_defaults(run=_demo)
    commands.add_parser("info", help="versions, devices and back ends").set_defaults(run=_info)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, OSError, MemoryError, gpukde.BackendError) as error:
        print(f"gpukde: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
