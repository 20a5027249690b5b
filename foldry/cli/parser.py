"""The command line's grammar and help."""

import argparse
import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from foldry.cli import commands, inputs

_EXAMPLES = """\
examples:
  foldry compile model.onnx -o model.foldry
  foldry compile norms.py:rms 'float32[rows,768]' -o rms.o --target aarch64
  foldry run model.foldry x.npy -o y.npy
  foldry tune norms.py:rms x.npy --seconds 30 -o rms.foldry
  foldry explain norms.py:rms 'float32[rows,768]' --picture rms.png
  foldry bench model.onnx --size batch=64

FOLDRY_DEBUG=1 shows each launch, and the traceback of an error."""

_TRACEABLE = "a model.onnx, or file.py:function"
_ANY_SOURCE = "a saved module, a model.onnx, or file.py:function"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class _Command(_Parser):
    """Takes inputs on either side of the options, which a plain subparser does not."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse takes -1e-6 and -inf for options, but not a word that begins with a space.
        words = [f" {word}" if _is_negative_number(word) else word for word in args]
        options, rest = super().parse_known_args(words, namespace)
        end = rest.index("--") if "--" in rest else len(rest)
        if "inputs" in options and not any(word.startswith("-") for word in rest[:end]):
            options.inputs, rest = [*options.inputs, *rest[:end], *rest[end + 1 :]], []
        return options, rest


class _Once(argparse.Action):
    """Refuses a second output, which argparse would silently put in place of the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)


def _is_negative_number(word: str) -> bool:
    return word.startswith("-") and inputs.number_in(word) is not None


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="foldry",
        description="Compile array code with reductions into fused kernels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = importlib.metadata.version("foldry")
    top.add_argument("--version", action="version", version=f"foldry {version}")
    subparsers = top.add_subparsers(metavar="COMMAND", required=True, parser_class=_Command)

    def command(name: str, function: Callable[[Any], None]) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        added.set_defaults(command=function)
        return added

    compile_ = _with_source(command("compile", commands.compile_), _TRACEABLE)
    _add_output(compile_, required=True)

    run = _with_source(command("run", commands.run), _ANY_SOURCE)
    run.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        metavar="FILE",
        help="a .npy file, once for each result, or one .npz for all (default: print them)",
    )

    tune = _with_source(command("tune", commands.tune), _TRACEABLE, makes_data=True)
    tune.add_argument("--seconds", type=float, default=10.0, help="the time budget (default: 10)")
    tune.add_argument(
        "--plot", type=Path, action=_Once, metavar="IMAGE", help="plot the trials, as .png or .svg"
    )
    _add_output(tune, required=False)

    explain = _with_source(command("explain", commands.explain), _ANY_SOURCE)
    explain.add_argument("--code", action="store_true", help="print the generated code too")
    explain.add_argument(
        "--picture",
        type=Path,
        action=_Once,
        metavar="IMAGE",
        help="draw the kernels, as .png or .svg",
    )

    bench = _with_source(command("bench", commands.bench), _ANY_SOURCE, makes_data=True)
    bench.add_argument("--seconds", type=float, default=1.0, help="for each side (default: 1)")

    cache = command("cache", commands.cache_)
    cache.add_argument("action", choices=("info", "clear"))
    cache.add_argument("--tuning", action="store_true", help="clear the tuning records too")
    return top


def _with_source(
    command: argparse.ArgumentParser, source: str, makes_data: bool = False
) -> argparse.ArgumentParser:
    command.add_argument("source", metavar="SOURCE", help=source)
    command.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        default=[],
        help="for each argument in turn: a .npy file, a number, or a spec such as"
        " 'float32[rows,768]', where a name stands for any size",
    )
    command.add_argument(
        "--target",
        help="cpu (the default: this machine), x86, x86:avx2, x86:avx512, aarch64, cuda,"
        " cuda:sm_90, ascend or ascend:910B1",
    )
    command.add_argument(
        "--constant",
        type=_assignment(json.loads, "NAME=JSON, such as 'axes=[0,2]'"),
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="fix an input of an ONNX model, or a keyword argument of a function",
    )
    if makes_data:
        command.add_argument(
            "--size",
            type=_assignment(int, "NAME=N, such as rows=2048"),
            action="append",
            default=[],
            metavar="NAME=N",
            help="the value of a named size; an input that is not a file gets random data",
        )
    return command


def _add_output(command: argparse.ArgumentParser, required: bool) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        action=_Once,
        required=required,
        metavar="FILE",
        help="the module to save; or NAME.o, for an object file and the C header NAME.h",
    )
    command.add_argument("--name", help="of the function in C (default: foldry_ and its own name)")


def _assignment(read: Callable[[str], Any], form: str) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        try:
            name, value = text.rsplit("=", 1)
            return name, read(value)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {form}, not {text!r}") from None

    return parse
