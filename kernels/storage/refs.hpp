// A block reference. tests/storage checks it against REF in arraystore/storage/refs.py.
#pragma once

#include "binding.hpp"

struct [[gnu::packed]] Ref {
    u64 base, nonce, offset;
    u32 length, size, checksum;
    u16 children, codec;
};
static_assert(sizeof(Ref) == 40);

u32 crc32c(const u8* at, size_t size);  // in storage/checksum.cpp
