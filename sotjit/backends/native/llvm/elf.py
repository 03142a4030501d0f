"""Lays out and relocates an ELF object for x86-64, for systems on which llvmlite has no JITLink.

The image is one read-only piece that runs at any address: the object's sections, and then a stub
for each function that it imports. So no reference in it is out of the reach of 32 bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # Types of section.
_WRITTEN, _LOADED = 1, 2  # Their flags.
_PC32, _PLT32 = 2, 4  # Types of relocation.
_GOTPCREL = 9, 41, 42
_STUB = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"  # jmp [rip + 2], to the address that follows.


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def of(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


def image_of(code: bytes, entry: str, address_of: Callable[[str], int]) -> tuple[bytes, int]:
    """The image of an object, and the offset of its function `entry` in that image."""
    start, count = struct.unpack_from("<40xQ12xH", code)
    headers = struct.iter_unpack("<IIQQQQIIQQ", code[start : start + 64 * count])
    sections = list(map(_Section._make, headers))
    image, starts = bytearray(), {}

    def append(data: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)) + data)
        return len(image) - len(data)

    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            if section.flags & _WRITTEN and section.size:
                raise NotImplementedError("a module has variables")
            starts[number] = append(section.of(code), section.alignment)

    table = next(section for section in sections if section.type == _SYMBOL_TABLE)
    strings, symbols, offsets, imports = sections[table.link].of(code), [], {}, set()
    for number, (text, home, value) in enumerate(struct.iter_unpack("<I2xHQ8x", table.of(code))):
        name = strings[text : strings.index(0, text)].decode()
        if name and not home:
            offsets[number] = append(_STUB + struct.pack("<Q", address_of(name)), 16)
            imports.add(number)
        elif home in starts:
            offsets[number] = starts[home] + value
        symbols.append(name)

    for section in sections:
        if section.type != _RELOCATIONS or section.info not in starts:
            continue
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.of(code)):
            place, target = starts[section.info] + offset, offsets[symbol]
            if kind in _GOTPCREL and symbol in imports:
                target += len(_STUB)
            elif kind not in (_PC32, _PLT32):
                raise NotImplementedError(f"a module has a relocation of type {kind}")
            struct.pack_into("<i", image, place, target + addend - place)
    return bytes(image), offsets[symbols.index(entry)]
