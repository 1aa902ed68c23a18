"""Runs a script as `python3 script.py` would, in an interpreter that was started before the script was known.

The instructions arrive on descriptor 3 as NUL-separated fields: working folder, umask, flags, import root, package,
entry point, the number of variables, the variables, and then argv. Its own arguments, if any, are the script's
path and import statements to execute ahead. Works on Python 3.7 and later.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

INSTRUCTIONS = 3


def receive() -> "list[str]":
    had_gc = "gc" in sys.modules
    import gc

    if not had_gc:
        del sys.modules["gc"]
    # The first use of the compiler faults in its pages, which is slow under gVisor.
    exec(compile(b"def f(a):\n return [f'{b}' for b in a]\nf('a')", "", "exec"), {})  # noqa: S102
    # The collections at exit then skip all that start-up made.
    gc.freeze()
    os.write(INSTRUCTIONS, b"w")
    chunks: "list[bytes]" = []
    while not chunks or chunks[-1]:
        chunks.append(os.read(INSTRUCTIONS, 1 << 16))
    os.close(INSTRUCTIONS)
    return os.fsdecode(b"".join(chunks)).split("\0")


def preload_modules(script: str, statements: "list[str]") -> "Callable[[], None]":
    """Returns the function to call when the run starts."""
    path = os.path.join(os.path.dirname(__file__), "preload.py")
    namespace: "dict[str, Any]" = {"__name__": "preload", "__file__": path}
    with open(path, "rb", buffering=0) as file:
        exec(file.read(), namespace)  # noqa: S102
    set_import_path(os.path.dirname(os.path.realpath(script)), os.environ["SKILL_DIR"])
    namespace["preload_modules"](statements)
    return namespace["restart_clocks"]  # type: ignore[no-any-return]


def set_import_path(script_directory: str, root: str) -> None:
    sys.path[0] = script_directory
    if root not in sys.path[1:]:
        sys.path.insert(1, root)


def hide_own_frames() -> None:
    """Has the interpreter report the error that is being raised, without this file's part of the traceback."""
    hook, own = sys.excepthook, globals()

    def report(kind: "type[BaseException]", error: BaseException, _: object) -> None:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_globals is own:
            trace = trace.tb_next
        sys.excepthook, sys.last_traceback = hook, trace
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = report


def call(module: object, entry_point: str) -> None:
    function = getattr(module, entry_point, None)
    if not callable(function):
        sys.exit(f"blitz: {sys.argv[0]} has no function `{entry_point}`, which is its entry_point")
    value = function()
    if hasattr(value, "__await__"):
        import asyncio

        value = asyncio.run(value)
    sys.exit(value)


def main() -> None:
    # A new module, since a frozen one would be torn down in another order than a script's.
    own, module = sys.modules["__main__"], type(sys)("__main__")
    sys.modules["__main__"] = module
    restart_clocks = preload_modules(sys.argv[1], sys.argv[2:]) if len(sys.argv) > 2 else None
    cwd, umask, flags, root, package, entry_point, count, *rest = receive()
    variables, argv = rest[: int(count)], rest[int(count) :]
    path = argv[0]
    os.chdir(cwd)
    os.umask(int(umask))
    if "m" in flags:
        os.dup2(1, 2)
    if "l" in flags:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for variable in variables:
        name, _, value = variable.partition("=")
        # Their order must not depend on which were set when this interpreter started.
        os.environ.pop(name, None)
        os.environ[name] = value
    sys.argv[:] = argv
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = argv
    set_import_path(os.path.dirname(os.path.realpath(path) if "k" in flags else path), root)
    if restart_clocks:
        restart_clocks()

    name = module.__name__ = os.path.splitext(os.path.basename(path))[0] if entry_point else "__main__"
    loader = type(own.__loader__)(name, path)  # type: ignore[call-arg]
    if "__annotations__" in vars(own):
        module.__annotations__ = {}
    vars(module).update(__builtins__=own.__builtins__, __file__=path, __cached__=None)
    vars(module).update(__loader__=loader, __package__=package or None)
    sys.modules.setdefault(name, module)
    try:
        with open(path, "rb", buffering=0) as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # noqa: S102
        if entry_point:
            call(module, entry_point)
    except SystemExit:
        raise
    except BaseException:
        hide_own_frames()
        raise
    finally:
        del module


main()
