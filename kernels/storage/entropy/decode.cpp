// Decoding blocks of the entropy codec. Every count is checked, so any bytes are safe to decode.
#include <string>

#include "dispatch.hpp"
#include "storage/entropy/bytes.hpp"
#include "storage/refs.hpp"

namespace entropy {
namespace {

class Decoder {
public:
    // `SLACK` bytes after the stored ones must be readable.
    Decoder(const u8* stored, size_t length) : at_(stored), end_(stored + length) {}

    // `shapes` receives the groups, the lanes, the count of fields and their widths, of each section.
    void block(u8* out, size_t size, std::vector<i64>* shapes = nullptr) {
        while (size) {
            size_t groups = number(), lanes = number(), fields = number();
            const u8* logs = take(bytes_for(2 * fields));
            std::vector<u8> widths(fields);
            for (size_t i = 0; i < fields; i++) widths[i] = 1 << (logs[i / 4] >> i % 4 * 2 & 3);
            Section section(lanes, std::move(widths));
            section.groups = groups;
            require(groups && section.rows() <= MOST_ROWS && section.bytes() <= size,
                    "a section does not fit its block");
            if (shapes) {
                shapes->insert(shapes->end(), {i64(groups), i64(lanes), i64(fields)});
                shapes->insert(shapes->end(), section.widths.begin(), section.widths.end());
            }
            section_ = &section, target_ = out;
            for (field_ = 0; field_ < fields; field_++)
                with_width(section.widths[field_], [&]<class T>(T) { field<T>(); });
            out += section.bytes(), size -= section.bytes();
        }
        require(at_ == end_, "bytes are left over");
    }

private:
    const u8 *at_, *end_;
    const Section* section_ = nullptr;
    u8* target_ = nullptr;
    size_t field_ = 0;

    const u8* take(size_t size) {
        require(size <= size_t(end_ - at_), "it ends early");
        return (at_ += size) - size;
    }

    template <class T>
    T item() {
        return load<T>(take(sizeof(T)));
    }

    size_t number() {
        size_t low = item<u8>();
        return low < 128 ? low : low - 128 + 128 * size_t(item<u16>());
    }

    template <class T>
    void field() {
        size_t rows = section_->rows();
        if constexpr (sizeof(T) > 1) {  // pages of floats go straight to their place
            bool aligned = reinterpret_cast<uintptr_t>(target_) % sizeof(T) == 0;
            if (section_->widths.size() == 1 && aligned && Form(*at_ >> 4) == Form::planes)
                return void(column(rows, reinterpret_cast<T*>(target_), 1));
        }
        Scratch<T> values(rows);
        section_->scatter(column<T>(rows, values, 1), field_, target_);
    }

    // Returns `out`, or where the values lie among the stored bytes. Only `planes` needs no slack in `out`.
    template <class T>
    const T* column(size_t count, T* out, int depth) {
        if (!count) return out;
        require(depth <= MOST_DEPTH, "columns are nested too deeply");
        u8 tag = item<u8>();
        Form form = Form(tag >> 4);
        int parameter = tag & 15, below = depth + 1;
        if (form == Form::constant) std::fill_n(out, count, item<T>());
        else if (form == Form::delta) delta(count, out, below);
        else if (form == Form::common) common(count, out, below);
        else if (form == Form::repeat) repeat(count, out, below);
        else if (form == Form::follow) follow(count, out, below);
        else if constexpr (sizeof(T) == 1) {
            require(parameter <= 8, "a byte has more than 8 bits");
            if (form == Form::packed && parameter == 8) return take(count);
            require(form == Form::packed || form == Form::huffman, "a column's form is unknown");
            u8 base = item<u8>();
            if (form == Form::packed) unpack(take(bytes_for(count * parameter)), count, base, parameter, out);
            else huffman(count, base, parameter, out, below);
        } else if (form == Form::planes) planes(count, out, below);
        else {
            require((form == Form::decimal || form == Form::single) && sizeof(T) == 8,
                    "a column's form is unknown");
            if constexpr (sizeof(T) == 8)
                decimal(count, Decimals(parameter, form == Form::single), out, below);
        }
        return out;
    }

    const u8* mask(size_t count, u8* out, int depth) {
        MaskForm form = MaskForm(item<u8>());
        if (form == MaskForm::bits) return take(bytes_for(count));
        size_t listed = number(), words = (count + 63) / 64;
        require(form <= MaskForm::edges && listed <= count / 2, "a mask is malformed");
        Scratch<u16> gaps(listed);
        column<u16>(listed, gaps, depth);
        u64* bits = reinterpret_cast<u64*>(out);
        std::fill_n(bits, words, 0);
        u64 word = 0;
        for (size_t i = 0, next = 0, last = 0; i < listed; i++) {
            size_t place = next + gaps[i];
            require(place < count, "a mask is malformed");
            word = (word & -u64(place / 64 == last)) | u64(1) << place % 64;
            bits[last = place / 64] = word;
            next = place + 1;
        }
        if (form == MaskForm::zeros)
            for (size_t i = 0; i < words; i++) bits[i] = ~bits[i];
        if (form == MaskForm::edges)
            for (u64 i = 0, carry = 0; i < words; i++) {
                u64 x = bits[i];
                for (int shift = 1; shift < 64; shift *= 2) x ^= x << shift;
                bits[i] = x ^= carry;
                carry = -(x >> 63);
            }
        return out;
    }

    // The values that a guess gets wrong, and a mask of where they are.
    template <class T>
    struct Misses {
        Scratch<u8> mask_room;
        Scratch<T> room;
        const u8* mask;
        size_t count;
        const T* values;
        Misses(Decoder& from, size_t rows, int depth)
            : mask_room(bytes_for(rows)), room(rows), mask(from.mask(rows, mask_room, depth)),
              count(count_marked(mask, rows)), values(from.column<T>(count, room, depth)) {}
    };

    template <class T>
    void common(size_t count, T* out, int depth) {
        T usual = item<T>();
        Misses<T> misses(*this, count, depth);
        if constexpr (sizeof(T) == 1)
            if (misses.count > count / 32) return merge(&usual, 0, misses.values, misses.mask, count, out);
        std::fill_n(out, count, usual);
        each_marked(misses.mask, count, [out, next = misses.values](size_t i) mutable { out[i] = *next++; });
    }

    template <class T>
    void repeat(size_t count, T* out, int depth) {
        Misses<T> misses(*this, count, depth);
        const u8* mask = misses.mask;
        require(mask[0] & 1, "the first item repeats nothing");
        const T* next = misses.values;
        if (misses.count > count / 16) {
            for (size_t i = 0; i < count; i += 8)
                for (size_t k = 0, bits = mask[i / 8]; k < 8; k++) {
                    next += bits >> k & 1;
                    out[i + k] = next[-1];
                }
            return;
        }
        size_t start = 0;
        auto run_to = [&](size_t stop) {
            T value = *next++;
            for (; start < stop; start += SLACK / sizeof(T))
                std::fill_n(out + start, SLACK / sizeof(T), value);
            start = stop;
        };
        each_marked(mask, count, [&](size_t i) {
            if (i) run_to(i);
        });
        run_to(count);
    }

    template <class T>
    void follow(size_t count, T* out, int depth) {
        size_t back = number();
        require(back <= field_ && (!back || count == section_->rows()), "a column follows no field");
        Misses<T> misses(*this, count, depth);
        Scratch<T> room(SLOTS);
        T* seen = room;
        std::fill_n(seen, SLOTS, 0);
        auto decode = [=, mask = misses.mask, next = misses.values](auto slot) mutable {
            T last = 0;
            for (size_t i = 0; i < count; i++) {
                T* guess = seen + slot(i, last);
                size_t missed = mask[i / 8] >> i % 8 & 1;
                out[i] = *guess = last = T((*next & -missed) | (*guess & (missed - 1)));
                next += missed;
            }
        };
        if (!back) return decode([](size_t, T last) { return slot_of(last); });
        Scratch<u16> slots(count);
        section_->slots(target_, field_ - back, slots);
        decode([keys = slots.data](size_t i, T) { return keys[i]; });
    }

    template <class T>
    void delta(size_t count, T* out, int depth) {
        T last = item<T>();
        const T* steps = column(count, out, depth);
#pragma GCC unroll 8
        for (size_t i = 0; i < count; i++) out[i] = last += T(steps[i] - BIAS<T>);
    }

    void decimal(size_t count, Decimals decimals, u64* out, int depth) {
        column(count, out, depth);
        Scratch<u64> errors(count);
        column<u64>(count, errors, depth);
        for (size_t i = 0; i < count; i++)
            out[i] = decimals.bits_of(i64(out[i] - BIAS<u64>)) + errors[i] - BIAS<u64>;
    }

    template <class T>
    void planes(size_t count, T* out, int depth) {
        Scratch<u8> room(sizeof(T) * (count + SLACK));
        std::array<const u8*, sizeof(T)> planes;
        for (size_t k = 0; k < sizeof(T); k++)
            planes[k] = column<u8>(count, room + k * (count + SLACK), depth);
        // Compilers interleave faster in 16-byte vectors than in wider ones, so this is not `vectorized`.
        u8* to = reinterpret_cast<u8*>(out);
#pragma GCC ivdep
        for (size_t i = 0; i < count; i++)
            for (size_t k = 0; k < sizeof(T); k++) to[i * sizeof(T) + k] = planes[k][i];
    }

    void huffman(size_t count, u8 base, int low_bits, u8* out, int depth) {
        size_t symbols = item<u8>() + 1;
        u8 lengths[256 + SLACK];
        Code code(column<u8>(symbols, lengths, depth), symbols);
        for (size_t rank = 0; rank < code.size; rank++)
            code.symbols[rank] = u8(base + (code.symbols[rank] << low_bits));
        branch(code, 0, code.size, 0, count, out);
        if (!low_bits) return;
        Scratch<u8> low(count);
        unpack(take(bytes_for(count * low_bits)), count, 0, low_bits, low);
        vectorized([=, low = low.data] {
#pragma GCC ivdep
            for (size_t i = 0; i < (count + 31) / 32 * 32; i++) out[i] += low[i];
        });
    }

    // The `count` symbols whose ranks are in [first, stop), and whose codes share their first `known` bits.
    void branch(const Code& code, size_t first, size_t stop, int known, size_t count, u8* out) {
        if (stop - first == 1) return void(std::memset(out, code.symbols[first], count));
        if (stop - first == 2)
            return pick(code.symbols[first], code.symbols[first + 1], take(bytes_for(count)), count, out);
        if (code.flat(first, stop)) {
            int bits = code.lengths[first] - known;
            unpack(take(bytes_for(count * bits)), count, u8(first), bits, out);
            return translate(out, count, code.symbols, u8(first), u8(stop - 1), out);
        }
        const u8* mask = take(bytes_for(count));
        size_t middle = code.middle(first, stop), ones = count_marked(mask, count), zeros = count - ones;
        Scratch<u8> both(count + SLACK);
        bool lone = middle - first == 1;
        branch(code, first, middle, known + 1, lone ? 1 : zeros, both);
        branch(code, middle, stop, known + 1, ones, both + zeros + 1);
        merge(both, !lone, both + zeros + 1, mask, count, out);
    }
};

// The stored bytes are copied first, so they may lie in `out`.
void decode(const u8* stored, size_t length, Span<u8> out, std::vector<i64>* shapes = nullptr) {
    auto run = [&](u8* copy) {
        std::copy_n(stored, length, copy);
        Decoder(copy, length).block(out.data, out.size, shapes);
    };
    if (length <= SECTION_BYTES) run(Scratch<u8>(length));
    else run(std::vector<u8>(length + SLACK).data());  // too large for a thread to keep
}

void entropy_decode(Span<const u8> stored, Span<u8> out) {
    nb::gil_scoped_release released;
    decode(stored.data, stored.size, out);
}

// Decodes blocks whose stored bytes lie at the start of their places in `buffer`. Returns (position, reason)
// for those that are malformed, and (position, "") for those of other codecs, which it leaves as they are.
nb::list decode_blocks(Span<const Ref> refs, Span<u8> buffer, Span<const i64> offsets) {
    require(offsets.size == refs.size, "each block needs one offset");
    std::vector<std::pair<size_t, std::string>> left;
    {
        nb::gil_scoped_release released;
        for (size_t i = 0; i < refs.size; i++) {
            size_t length = refs[i].length, size = refs[i].size;
            require(length <= size && fits(offsets[i], size, buffer.size), "a block lies outside its buffer");
            u8* block = buffer.data + offsets[i];
            try {
                if (refs[i].codec == ID) decode(block, length, {block, size});
                else if (refs[i].codec || length != size) left.emplace_back(i, "");
            } catch (const Malformed& error) {
                left.emplace_back(i, error.what());
            }
        }
    }
    nb::list found;
    for (auto& [i, reason] : left) found.append(nb::make_tuple(i, reason.c_str()));
    return found;
}

// The parts that `entropy_encode` needs to cut another block as this one was.
nb::bytes entropy_parts(Span<const u8> stored, u32 size) {
    std::vector<u8> block(size);
    std::vector<i64> shapes;
    decode(stored.data, stored.size, {block.data(), size}, &shapes);
    return as_bytes(shapes);
}

}  // namespace
}  // namespace entropy

KERNELS(m) {
    m.def("entropy_decode", entropy::entropy_decode, "stored"_a, "out"_a);
    m.def("decode_blocks", entropy::decode_blocks, "refs"_a, "buffer"_a, "offsets"_a);
    m.def("entropy_parts", entropy::entropy_parts, "stored"_a, "size"_a);
}
