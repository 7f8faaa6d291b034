"""The `knn` command.

`arguments` parses the command line, `jobs` reads, fits and predicts, `outputs` writes the requested files,
`summary` collects the figures, and `report` prints them.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from knnkit.cli.arguments import parse_arguments

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        # Imported only now, so that --help and invalid arguments are answered at once.
        with _pause_garbage_collection() if argv is None else nullcontext():
            from knnkit.cli.jobs import run_job
            from knnkit.cli.report import print_report

        print_report(run_job(arguments), arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (ValueError, OSError) as error:
        return _print_error(str(error).strip(), EXIT_BAD_INPUT)
    except MemoryError:
        return _print_error("out of memory. Use fewer rows or columns.", EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return _print_error("interrupted.", EXIT_INTERRUPTED)
    return 0


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from scanning the libraries' objects, which live until the process exits."""
    atexit.register(gc.freeze)  # For the libraries that are imported later.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _print_error(message: str, exit_status: int) -> int:
    print(f"knn: {message}", file=sys.stderr)
    return exit_status
