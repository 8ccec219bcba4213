"""The smallest shared library for x86-64, written without a linker. The fields are in elf(5)."""

import struct

_ET_DYN, _EM_X86_64, _READ_WRITE, _PAGE_BYTES = 3, 62, 6, 4096
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 5, 6, 14
_HEADER, _SEGMENT, _ENTRY = (struct.Struct(f"<{f}") for f in ("16sHHIQQQI6H", "II6Q", "qQ"))
_NULL_SYMBOL = bytes(24)


def empty_library(soname: str) -> bytes:
    """A library that has a name and nothing else: a header, three segments and a string table."""
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + 4 * _ENTRY.size
    strings_at = symbols_at + len(_NULL_SYMBOL)
    strings = b"\0" + soname.encode() + b"\0"

    def segment(kind: int, start: int, end: int, alignment: int) -> bytes:
        size = end - start
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)

    identification = b"\x7fELF\2\1\1"  # 64 bits, little-endian, version 1
    sizes = _HEADER.size, _SEGMENT.size, 3, 0, 0, 0  # and no sections
    entries = (_DT_SONAME, 1), (_DT_STRTAB, strings_at), (_DT_SYMTAB, symbols_at), (_DT_NULL, 0)
    return b"".join(
        [
            _HEADER.pack(identification, _ET_DYN, _EM_X86_64, 1, 0, _HEADER.size, 0, 0, *sizes),
            segment(_PT_LOAD, 0, strings_at + len(strings), _PAGE_BYTES),
            segment(_PT_DYNAMIC, dynamic_at, symbols_at, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # without it, the loader makes stacks executable
            *(_ENTRY.pack(*entry) for entry in entries),
            _NULL_SYMBOL,
            strings,
        ]
    )
