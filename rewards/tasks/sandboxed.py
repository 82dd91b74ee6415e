"""This script runs inside the sandbox, where it can import only the standard library.

It forks into a judge, which runs the tests, and a second process, which runs the model's program. The judge calls the
program's functions through a pipe, and only plain values come back. The verdict is the judge's exit status, so nothing
that the program prints, patches or returns can stand in for a passed test.
"""

import ast
import builtins
import ctypes
import json
import operator
import os
import random
import resource
import signal
import sys
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import IO, Any

PASSED, FAILED, TIMED_OUT = 40, 41, 42
READY = b"ready\n"
MEMORY_BYTES, REPLY_BYTES = 1 << 30, 16 << 20
# Every other system call fails, among them those that start a process or a thread, open a socket or send a signal.
SYSTEM_CALLS = """
    read readv pread64 write writev open openat close lseek stat lstat fstat newfstatat statx access faccessat readlink
    readlinkat getdents64 getcwd mmap munmap mremap mprotect madvise brk futex rt_sigaction rt_sigprocmask rt_sigreturn
    sigaltstack clock_gettime clock_getres gettimeofday time times nanosleep clock_nanosleep restart_syscall sched_yield
    getrandom getrusage getpid gettid getuid geteuid getgid getegid wait4 exit exit_group
"""
ALLOW, DENY = 0x7FFF0000, 0x00050001  # These are libseccomp's SCMP_ACT_ALLOW and SCMP_ACT_ERRNO(EPERM).
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
NUMBERS = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
ERRORS = {name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)}
# The tests may do these things to an object of the program's. They may not compare it, as it could equal anything.
ACTIONS: dict[str, Callable[..., Any]] = {
    **{"call": operator.call, "getattr": getattr, "setattr": setattr, "getitem": operator.getitem},
    **{"setitem": operator.setitem, "iter": iter, "next": next, "len": len, "bool": bool, "str": str, "repr": repr},
}


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Write a value for JSON. An object that is not plain data stays where it is, and `refer` gives its number."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [encode(pair, refer) for pair in value.items()]]
    for name, kind in (CONTAINERS | NUMBERS).items():
        if isinstance(value, kind):
            return [name, str(value) if name in NUMBERS else [encode(item, refer) for item in value]]  # type: ignore
    return ["object", refer(value)]


def decode(data: Any, find: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name == "object":
        return find(content)
    if name in NUMBERS:
        return NUMBERS[name](content)
    return (CONTAINERS | {"dict": dict})[name](decode(item, find) for item in content)


def send(pipe: IO[str], message: Any) -> None:
    print(json.dumps(message), file=pipe, flush=True)


def serve(requests: IO[str], replies: IO[str]) -> None:
    """Run the program, and then do what the judge asks. The object with the number 0 is the program's module."""
    module = sys.modules["solution"] = type(sys)("solution")
    exec(json.loads(requests.readline()), vars(module))
    objects: dict[int, Any] = {0: module}

    def refer(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    send(replies, list(vars(module)))
    for line in requests:
        action, arguments, keywords = decode(json.loads(line), objects.__getitem__)
        try:
            outcome = [None, ACTIONS[action](*arguments, **keywords)]
        except Exception as error:
            outcome = [next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error)]
        send(replies, encode([*outcome, [*arguments, *keywords.values()]], refer))


class Remote:
    """This stands in the judge for an object of the program's."""


def judge(child: int, requests: IO[str], replies: IO[str]) -> None:
    """Run the tests, and raise if they fail. They are read after the fork, so the program never has them in memory."""
    program, tests, asked_for = json.load(sys.stdin)
    remotes: dict[int, Remote] = {}
    numbers: dict[int, int] = {}
    called = []

    def find(number: int) -> Remote:
        numbers[id(remote := remotes.setdefault(number, Remote()))] = number
        return remote

    def exchange(message: Any, read: Callable[[Any], Any]) -> Any:
        """A program that ends or sends no proper reply has failed, even if the tests would catch an exception."""
        try:
            send(requests, message)
            if line := replies.readline(REPLY_BYTES):
                return read(json.loads(line))
            killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        except Exception:
            killed = False
        os._exit(TIMED_OUT if killed else FAILED)

    def ask(action: str, /, *arguments: Any, **keywords: Any) -> Any:
        message = encode([action, arguments, keywords], lambda value: numbers[id(value)])
        error, result, changed = exchange(message, lambda reply: decode(reply, find))
        called.append(action == "call")
        for before, after in zip([*arguments, *keywords.values()], changed, strict=True):
            if isinstance(before, list | dict | set) and before != after:  # The program changed it in place.
                before.clear()
                before.extend(after) if isinstance(before, list) else before.update(after)
        if error:
            raise ERRORS.get(error, Exception)(result)
        return result

    for action in ACTIONS:
        setattr(Remote, f"__{action}__", (lambda name: lambda *args, **kwargs: ask(name, *args, **kwargs))(action))

    # The program may not replace the built-ins or the modules with which the tests check it.
    defined, nodes = exchange(program, set), list(ast.walk(ast.parse(tests)))
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    scope: dict[str, Any] = {"__name__": "__main__"}
    for name in sorted({node.id for node in nodes if isinstance(node, ast.Name)}):
        if name in (dotted - assigned) & sys.stdlib_module_names and name not in asked_for:
            scope[name] = __import__(name)
        elif name in defined and (name in asked_for or not hasattr(builtins, name)):
            scope[name] = getattr(find(0), name)
    exec(tests, scope)
    assert any(called), "the tests never called the program"


def limit(seconds: int) -> Callable[[], None]:
    """Set the limits that both processes inherit. Return the function that closes the other system calls to them."""
    limits = {"CPU": seconds, "AS": MEMORY_BYTES, "CORE": 0, "FSIZE": 0, "NOFILE": 64}
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    # A limit on the number of processes would not bind root, as whom containers often run.
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(DENY))
    for name in SYSTEM_CALLS.split():
        seccomp.seccomp_rule_add(rules, ALLOW, seccomp.seccomp_syscall_resolve_name(name.encode()), 0)

    def lock() -> None:
        if seccomp.seccomp_load(rules):
            raise OSError("the kernel refused the seccomp filter")

    return lock


def main() -> None:
    lock = limit(int(sys.argv[1]))
    sys.set_int_max_str_digits(0)
    (from_judge, to_program), (from_program, to_judge) = os.pipe(), os.pipe()
    child = os.fork()
    for number in (from_judge, to_judge) if child else (to_program, from_program):
        os.close(number)
    if not child:
        os.dup2(1, 0)  # Standard output is /dev/null, and standard input has the tests.
        os.dup2(1, 2)
    lock()
    random.seed(0)
    status = FAILED
    try:
        if not child:
            serve(open(from_judge), open(to_judge, "w"))  # noqa: SIM115
        else:
            os.write(2, READY)
            os.close(2)
            sys.stderr = sys.stdout
            judge(child, open(to_program, "w"), open(from_program))  # noqa: SIM115
            status = PASSED
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
