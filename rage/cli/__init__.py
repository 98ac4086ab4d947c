"""The command line: parses arguments and calls the library. JAX is imported only when a command runs."""

import atexit
import functools
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tyro

import rage
from rage.cli.evaluate import run_check, run_score, run_sweep
from rage.cli.generate import run_generate
from rage.cli.train import run_fit, run_train
from rage.cli.vectors import run_vector

COMMANDS: dict[str, Callable[..., None]] = {
    "generate": run_generate,
    "sweep": run_sweep,
    "vector": run_vector,
    "fit": run_fit,
    "train": run_train,
    "score": run_score,
    "check": run_check,
}
SIGINT_EXIT_CODE = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand that `arguments` selects. The default is `sys.argv[1:]`.

    A `ValueError` or `OSError` exits with a one-line message instead of a traceback.
    """
    # Importing JAX and tracing allocate millions of objects that live until exit. Scanning them in each garbage
    # collection, and again at exit, would take a quarter of a short command's run time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Input files are read as UTF-8 in any locale, so the output uses the same encoding.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        _reject_duplicate_options(sys.argv[1:] if arguments is None else arguments)
        tyro.extras.subcommand_cli_from_dict(
            {name: _add_compilation_cache(command) for name, command in COMMANDS.items()},
            prog="rage",
            description="Decode and steer language models.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except BrokenPipeError:  # The consumer, such as `head`, closed the pipe. Skip the flush at exit.
        sys.stdout = None
    except (ValueError, OSError) as error:
        one_line_message = " ".join(str(error).split())
        sys.exit(f"rage: {one_line_message}")
    except KeyboardInterrupt:
        print("rage: interrupted; run the same command again to resume a sweep or a training run", file=sys.stderr)
        sys.exit(SIGINT_EXIT_CODE)


def _add_compilation_cache(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that it first enables the persistent compilation cache.

    Enabling the cache imports JAX, so it is deferred until the arguments have been parsed.
    """

    @functools.wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> None:
        rage.cache_compilations()
        command(*args, **kwargs)

    return run_command


def _reject_duplicate_options(arguments: Sequence[str]) -> None:
    """Raise `ValueError` if an option occurs twice in `arguments`, since the parser silently keeps only the last."""
    option_names = [argument.partition("=")[0].replace("_", "-") for argument in arguments if argument.startswith("--")]
    for name in option_names:
        count = option_names.count(name)
        if count > 1:
            raise ValueError(f"{name} occurs {count} times; expected it once, followed by all its values")
