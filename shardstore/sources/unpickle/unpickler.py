"""The pickle instruction set.

Python's own unpicklers allocate what a file declares, and apply instructions to whatever is on the stack. This one
checks both. It is one loop over a buffer because a call per instruction would double the time.
"""

import codecs
import gc
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.limits import watch_memory
from ...errors import SourceError
from ..bytestream import Stream
from ..failures import cut_short, damaged, exactly
from .calls import Calls, DryCalls, reused_pickler
from .standins import Load

_LOOKAHEAD = 272  # an instruction with a one-byte length fits
_ROUND = 2048  # instructions between two looks at the memory

_CAN_BE_LARGE = {bytes, bytearray, list, tuple, dict, set, frozenset, np.ndarray}

_INT32 = struct.Struct("<i").unpack_from
_UINT32 = struct.Struct("<I").unpack_from
_DOUBLE = struct.Struct(">d").unpack_from
_FLOATS = re.compile(rb"(?:G.{8}){16,1000}+", re.DOTALL).match
_FLOAT_RUN = np.dtype([("opcode", "u1"), ("value", ">f8")])


class Unpickler(Calls):
    """Reads one pickle, and leaves the stream just after it."""

    def load(self) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # all that is made stays alive, so a search for garbage would only cost time
        try:
            return self.settle(self.run())
        finally:
            if collecting:
                gc.enable()

    def another(self, stream: Stream, persistent: Callable[[Any], Any] | None = None, dry: bool = False) -> Load:
        return (_Scanner if dry else Unpickler)(stream, self.job, persistent)

    def run(self) -> Any:
        stream, moved, call = self.stream, self.moved, self.call
        stack: list[Any] = []
        marks: list[list[Any]] = []
        memo: dict[int, Any] = {}
        data, at, refill = stream.buffer, stream.position, -1
        try:
            while True:
                watch_memory()
                for _ in range(_ROUND):
                    if at > refill:
                        if at > len(data):
                            raise cut_short()
                        stream.position = at
                        stream.fill(_LOOKAHEAD)
                        data, at = stream.buffer, stream.position
                        refill = len(data) - (_LOOKAHEAD if len(data) - at >= _LOOKAHEAD else 0)
                    op = data[at]
                    at += 1
                    if op == 0x94:  # MEMOIZE
                        memo[len(memo)] = stack[-1]
                    elif op == 0x4B:  # BININT1
                        stack.append(data[at])
                        at += 1
                    elif op == 0x68:  # BINGET
                        value = memo[data[at]]
                        at += 1
                        stack.append(value := moved[id(value)][1] if id(value) in moved else value)
                        if type(value) in _CAN_BE_LARGE:
                            self.may_share = True
                    elif op == 0x72:  # LONG_BINPUT
                        memo[_UINT32(data, at)[0]] = stack[-1]
                        at += 4
                    elif op == 0x4D:  # BININT2
                        stack.append(data[at] | data[at + 1] << 8)
                        at += 2
                    elif op == 0x52:  # REDUCE
                        args = stack.pop()
                        stack[-1] = call(stack[-1], args)
                    elif op == 0x28:  # MARK
                        marks.append(stack)
                        stack = []
                    elif op == 0x29:  # EMPTY_TUPLE
                        stack.append(())
                    elif op == 0x85:  # TUPLE1
                        stack[-1] = (stack[-1],)
                    elif op == 0x86:  # TUPLE2
                        value = stack.pop()
                        stack[-1] = (stack[-1], value)
                    elif op == 0x74:  # TUPLE
                        value, stack = tuple(stack), marks.pop()
                        stack.append(value)
                    elif op == 0x8C:  # SHORT_BINUNICODE
                        start, at = at + 1, at + 1 + data[at]
                        stack.append(data[start:at].decode("utf-8", "surrogatepass"))
                    elif op == 0x89:  # NEWFALSE
                        stack.append(False)
                    elif op == 0x4A:  # BININT
                        stack.append(_INT32(data, at)[0])
                        at += 4
                    elif op == 0x47:  # BINFLOAT
                        if data[at + 8] == 0x47 and (run := _FLOATS(data, at - 1)):
                            count = (run.end() - run.start()) // 9
                            stack += np.frombuffer(data, _FLOAT_RUN, count, at - 1)["value"].tolist()
                            at = run.end()
                        else:
                            stack.append(_DOUBLE(data, at)[0])
                            at += 8
                    elif op == 0x7D:  # EMPTY_DICT
                        stack.append({})
                    elif op == 0x75:  # SETITEMS
                        value, stack = stack, marks.pop()
                        self.set_items(stack[-1], value)
                    elif op == 0x42 or op == 0x58:  # BINBYTES, BINUNICODE
                        start, at = at + 4, at + 4 + _UINT32(data, at)[0]
                        self.may_share |= (
                            op == 0x58 and at - start > 256
                        )  # names are mentioned often, so text is judged here
                        if at <= len(data):
                            value = data[start:at]
                        else:
                            stream.position, count, at = start, at - start, 0
                            value = stream.take(count)
                            data, at, refill = stream.buffer, stream.position, -1
                        stack.append(value if op == 0x42 else value.decode("utf-8", "surrogatepass"))
                    elif op == 0x62:  # BUILD
                        value, stream.position = stack.pop(), at
                        stack[-1] = self.build(stack[-1], value)
                        if stream.buffer is not data or stream.position != at:  # joblib's array bytes follow it
                            data, at, refill = stream.buffer, stream.position, -1
                    elif op == 0x81:  # NEWOBJ
                        args = stack.pop()
                        stack[-1] = self.new(stack[-1], args)
                    elif op == 0x71:  # BINPUT
                        memo[data[at]] = stack[-1]
                        at += 1
                    elif op == 0x6A:  # LONG_BINGET
                        value = memo[_UINT32(data, at)[0]]
                        at += 4
                        stack.append(value := moved[id(value)][1] if id(value) in moved else value)
                        if type(value) in _CAN_BE_LARGE:
                            self.may_share = True
                    elif op == 0x43:  # SHORT_BINBYTES
                        start, at = at + 1, at + 1 + data[at]
                        stack.append(data[start:at])
                    elif op == 0x87:  # TUPLE3
                        value, second = stack.pop(), stack.pop()
                        stack[-1] = (stack[-1], second, value)
                    elif op == 0x5D:  # EMPTY_LIST
                        stack.append([])
                    elif op == 0x65:  # APPENDS
                        value, stack = stack, marks.pop()
                        self.extend(stack[-1], value)
                    elif op == 0x4E:  # NONE
                        stack.append(None)
                    elif op == 0x88:  # NEWTRUE
                        stack.append(True)
                    elif op == 0x51:  # BINPERSID
                        stack[-1] = self.persistent(stack[-1])
                    elif op == 0x2E:  # STOP
                        stream.position = at
                        if marks or len(stack) != 1:
                            raise damaged("its pickle stops with parts left over")
                        return stack[0]
                    else:
                        stream.position = at
                        try:
                            stack = self._run_rare(chr(op), stack, marks, memo)
                        except (ValueError, IndexError):  # a number or a text that is none, or an empty stack
                            raise damaged(f"its pickle makes no sense at byte {stream.tell():,}") from None
                        data, at, refill = stream.buffer, stream.position, -1
        except (IndexError, KeyError, struct.error, UnicodeDecodeError) as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # not from this loop's own look at the bytes
                raise
            if isinstance(error, KeyError):
                raise _unknown_reference() from None
            if at + 8 >= len(data):
                raise cut_short() from None
            raise damaged(f"its pickle makes no sense at byte {stream.tell() - stream.position + at:,}") from None

    def _line(self, is_text: bool = False) -> bytes:
        line = self.stream.readline()
        if not line.endswith(b"\n"):
            raise cut_short()
        if line.endswith(b"\r\n") and not is_text:  # Python 2 left a text's own carriage returns as they were
            raise windows_line_endings()
        return line[:-1]

    def _sized(self, width: int) -> bytes:
        return self.stream.take(self.stream.number(width))

    def _global(self) -> Any:
        return self.find(self._line().decode(), self._line().decode())

    def _run_rare(self, op: str, stack: list[Any], marks: list[list[Any]], memo: dict[int, Any]) -> list[Any]:
        """Run one of the other instructions, and return the stack."""
        self.may_share |= op in "g2VSTU\x8d"
        match op:
            case "a":  # APPEND
                item = stack.pop()
                self.extend(stack[-1], [item])
            case "s":  # SETITEM
                item, key = stack.pop(), stack.pop()
                self.set_items(stack[-1], [key, item])
            case "\x80":  # PROTO
                self.protocol = self.stream.number(1)
                if self.protocol > 5:
                    raise damaged(f"it claims pickle protocol {self.protocol}, and only 0 to 5 are known")
            case "\x95":  # FRAME, a hint for buffering
                self.stream.take(8)
            case "\x93":  # STACK_GLOBAL
                name = exactly(stack.pop(), str)
                stack[-1] = self.find(exactly(stack[-1], str), name)
            case "p":  # PUT
                memo[int(self._line()) % 2**32] = stack[-1]
            case "g":  # GET
                if (index := int(self._line())) not in memo:
                    raise _unknown_reference()
                stack.append(self.current(memo[index]))
            case "\x92":  # NEWOBJ_EX
                kwargs, args = stack.pop(), stack.pop()
                stack[-1] = self.new(stack[-1], args, kwargs)
            case "0" if stack:  # POP
                stack.pop()
            case "0" | "1":  # POP of a mark, POP_MARK
                return marks.pop()
            case "2":  # DUP
                stack.append(stack[-1])
            case "\x90":  # ADDITEMS
                self.add_members(exactly(marks[-1][-1], set), stack)
                return marks.pop()
            case "l" | "d" | "\x91" | "i" | "o":
                marks[-1].append(self._gather(op, stack))
                return marks.pop()
            case _:
                stack.append(self._literal(op))
        return stack

    def _gather(self, op: str, items: list[Any]) -> Any:
        """Make a value of all that follows the mark."""
        if op == "l":  # LIST
            return items
        if op == "d":  # DICT
            return self.set_items({}, items)
        if op == "\x91":  # FROZENSET
            return frozenset(self.add_members(set(), items))
        cls = self._global() if op == "i" else items.pop(0)  # INST, OBJ: Python 2's old-style classes
        return self.call(cls, tuple(items)) if items else self.new(cls, ())

    def _literal(self, op: str) -> Any:
        match op:
            case "c":  # GLOBAL
                return self._global()
            case "\x96":  # BYTEARRAY8
                return self.stream.take_mutable(self.stream.number(8))
            case "U" | "T":  # SHORT_BINSTRING, BINSTRING. Latin-1 keeps every byte of a Python 2 str.
                return self._sized(1 if op == "U" else 4).decode("latin-1")
            case "\x8a" | "\x8b":  # LONG1, LONG4
                return int.from_bytes(self._sized(1 if op == "\x8a" else 4), "little", signed=True)
            case "\x8e":  # BINBYTES8
                return self._sized(8)
            case "\x8d":  # BINUNICODE8
                return self._sized(8).decode("utf-8", "surrogatepass")
            case "\x8f":  # EMPTY_SET
                return set()
            case "I":  # INT
                line = self._line()
                return line == b"01" if line in (b"00", b"01") else int(line)
            case "L":  # LONG
                return int(self._line().removesuffix(b"L"))
            case "F":  # FLOAT
                return float(self._line())
            case "V":  # UNICODE
                return self._line(is_text=True).decode("raw-unicode-escape")
            case "S":  # STRING
                line = self._line()
                if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
                    raise damaged("a string in its pickle has no quotes")
                return codecs.decode(line[1:-1], "unicode-escape")
            case "P":  # PERSID
                return self.persistent(self._line().decode())
            case "\x82" | "\x83" | "\x84":  # EXT1, EXT2, EXT4
                name = f"copyreg extension {self.stream.number(1 << (ord(op) - 0x82))}"
                return self.refuse(f"{name} (few programs register one, so it is more likely damaged)")
            case "\x97" | "\x98":  # NEXT_BUFFER, READONLY_BUFFER
                raise SourceError(
                    "its arrays were pickled out of band, and are not in it", advice="Save it without buffer_callback."
                )
        raise damaged(f"byte {self.stream.tell() - 1:,} is not a pickle instruction")


class _Scanner(DryCalls, Unpickler):
    """Runs through a pickle without building its value."""


def _unknown_reference() -> SourceError:
    return reused_pickler("a pickle in it refers to a value outside itself")


def windows_line_endings() -> SourceError:
    """Return the error for a pickle that went through text mode."""
    return SourceError(
        "it is a pickle whose line endings were changed to Windows' (CRLF), by text mode or by git's autocrlf",
        advice="Get the original bytes. For a text pickle (protocol 0), dos2unix restores them.",
    )
