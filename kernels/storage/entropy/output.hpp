// The encoder's growing output, in which several forms of a column can be tried and the cheapest kept.
#pragma once

#include "storage/entropy/format.hpp"

namespace entropy {

class Output {
public:
    size_t size = 0;
    const u8* data() const { return bytes_.data(); }

    // Room for `count` more bytes and the slack, valid until the next call.
    u8* grow(size_t count) {
        if (size + count + SLACK > bytes_.size()) bytes_.resize(size + count + SLACK + size / 2);
        return bytes_.data() + (size += count) - count;
    }
    void put(const void* from, size_t count) { std::memcpy(grow(count), from, count); }
    template <class T>
    void item(T value) {
        put(&value, sizeof(T));
    }
    void tag(Form form, int parameter = 0) { item(u8(u8(form) << 4 | parameter)); }
    void number(size_t value) {
        item(u8(value < 128 ? value : 128 + value % 128));
        if (value >= 128) item(u16(value / 128));
    }
    // Drops the bytes [start, stop).
    void erase(size_t start, size_t stop) {
        std::memmove(bytes_.data() + start, bytes_.data() + stop, size - stop);
        size -= stop - start;
    }

private:
    std::vector<u8> bytes_;
};

// Forms that compete for one place in the output.
class Contest {
public:
    explicit Contest(Output& out) : out_(out), start_(out.size) {}

    // Keeps what `write` adds if it is the cheapest so far. `price` is its time to decode, as bytes.
    template <class F>
    bool enter(size_t price, F write) {
        size_t before = out_.size;
        write();
        size_t cost = out_.size - before + price;
        if (cost >= best) return out_.size = before, false;
        if (before > start_) out_.erase(start_, before);
        best = cost;
        return true;
    }

    size_t best = SIZE_MAX;

private:
    Output& out_;
    size_t start_;
};

}  // namespace entropy
