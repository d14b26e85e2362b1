"""A stand-in for `python` that has the slow imports behind it. Linux only; tests use it through `launch.py`.

A server imports the modules once. The stand-in hands it its arguments, environment, folder and open files, and the
server forks a process that runs the program with them, to a normal exit. That process has the stand-in as its
`sys.executable`, so the ranks and workers that it starts are warm too.
"""

import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types

LARGEST_REQUEST, MOST_FILES = 1 << 20, 250


def stand_in(address, arguments):
    """Have the server run a program, pass signals on to it, and end as it ends."""
    files = [number for number in map(int, os.listdir("/dev/fd")) if os.path.exists(f"/dev/fd/{number}")]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps((arguments, dict(os.environ), os.getcwd(), files))], files)
    pid = int(server.recv(32))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(server.recv(32))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(listener):
    """Fork for each stand-in that connects, until the standard input ends. Only the forks return."""
    clients, abandoned = {}, set()  # (pid, client) by the pid's descriptor
    while True:
        waiting = {client: pid for pid, client in clients.values() if client not in abandoned}
        ready = select.select([0, listener, *clients, *waiting], [], [])[0][0]
        if ready == 0:
            os.killpg(0, signal.SIGKILL)
        elif ready is listener:
            client = listener.accept()[0]
            request, received, *_ = socket.recv_fds(client, LARGEST_REQUEST, MOST_FILES)
            if request and (pid := os.fork()) == 0:
                listener.close()
                client.close()
                for descriptor, (_, other) in clients.items():
                    os.close(descriptor)
                    other.close()
                return request, received
            for descriptor in received:
                os.close(descriptor)
            if request:
                clients[os.pidfd_open(pid)] = pid, client
                with contextlib.suppress(OSError):
                    client.send(b"%d" % pid)
        elif ready in waiting:  # the stand-in was killed
            os.kill(waiting[ready], signal.SIGKILL)
            abandoned.add(ready)
        else:
            pid, client = clients.pop(ready)
            os.close(ready)
            abandoned.discard(client)
            with client, contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def take_over(request, received, executable):
    """Become what a new interpreter would be in the stand-in's place. Return its arguments."""
    arguments, environment, folder, files = marshal.loads(request)
    aside = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(files) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(aside, files):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    before = os.environ["PYTHONPATH"].split(":")
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = [*environment["PYTHONPATH"].split(":"), *(path for path in sys.path[1:] if path not in before)]
    importlib.invalidate_caches()
    sys.stdout = sys.__stdout__ = open(1, "w", 1, closefd=False)  # noqa: SIM115 - the old one may think it can seek
    sys.executable = executable
    importlib.import_module("multiprocessing").set_executable(executable)
    importlib.import_module("tempfile").tempdir = None
    # Or ranks would draw the same numbers by accident.
    importlib.import_module("numpy.random").seed()
    importlib.import_module("torch").default_generator.seed()
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("site").execsitecustomize()
    return arguments


def run(first, *rest):
    """Run `-c code`, `-m module` or a script as `__main__`."""
    if first in ("-u", "-B", "-P"):
        return run(*rest)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        return exec(rest[0], vars(main))
    if first == "-m":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [os.getcwd()]
        return runpy._run_module_as_main(rest[0])  # as the interpreter does: run_module would put __main__ back
    main.__file__ = os.path.abspath(first)
    sys.argv[:], sys.path[:0] = [first, *rest], [os.path.dirname(main.__file__)]
    with open(main.__file__, "rb") as file:
        code = compile(file.read(), main.__file__, "exec")
    return exec(code, vars(main))


def server(descriptor, executable, *modules):
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # collections would touch every object, and so copy every page
    gc.enable()
    run(*take_over(*serve(socket.socket(fileno=int(descriptor))), executable))


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        server(*sys.argv[2:])
    else:
        stand_in(sys.argv[1], sys.argv[2:])
