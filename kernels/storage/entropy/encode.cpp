// Encoding blocks with the entropy codec. A glance at a column says which forms might pay; those are written,
// and the smallest is kept.
#include <functional>
#include <optional>

#include "dispatch.hpp"
#include "storage/entropy/bytes.hpp"
#include "storage/entropy/huffman.hpp"

namespace entropy {
namespace {

constexpr size_t FEW = 24;      // items; too few to be worth more than packing
constexpr size_t GLANCE = 128;  // items
constexpr size_t KEY_ROWS = 512, KEY_FIELDS = 16, BLOCKS_FOR_A_CONTEST = 16;

// The forms that a column may still try.
enum Tries { DELTA = 1, COMMON = 2, REPEAT = 4, DECIMAL = 8, ALL = 15 };

// The time to decode a form, as the bytes that it must save.
size_t price(Form form, size_t count) {
    size_t eighths = form >= Form::follow ? 8 : form == Form::common ? 1 : 2;  // of a bit
    return eighths * count / 64 + (form == Form::huffman ? 8 : 4);
}

// What won for a field when its forms last competed. Later blocks try that form alone while it does as well.
struct Habit {
    Form form = Form::constant;
    size_t back = 0;  // for `follow`
    size_t bytes = 0, rows = 0;
};

// How some items compare with their neighbours, and with items far away.
template <class T>
struct Glance {
    size_t size, repeats = 0, equals = 0;
    T commonest = 0;
    bool smooth;

    Glance(const T* values, size_t count) : size(std::min(count - 1, GLANCE)) {
        auto bits = [](T a, T b) { return size_t(std::bit_width(std::min(T(a - b), T(b - a)))); };
        size_t near = 0, far = 0, step = ((count - 1) << 16) / size;
        T matched[GLANCE + 1];
        for (size_t k = 0; k < size; k++) {
            // Even steps could fall in time with the rows of an image.
            u32 random = u32(k + 1) * u32(k + 1) * 0x9E3779B1u;
            size_t i = 1 + ((k * step + ((random >> 8 & 255) * (step - 65536) >> 8)) >> 16),
                   other = (random >> 16) * count >> 16;
            repeats += values[i] == values[i - 1], near += bits(values[i], values[i - 1]);
            matched[equals] = values[i];
            equals += values[i] == values[other], far += bits(values[i], values[other]);
        }
        // A vote among the values that were met twice.
        for (size_t k = 0, lead = 0; k < equals; k++) {
            if (!lead) commonest = matched[k];
            lead += matched[k] == commonest ? 1 : -1;
        }
        smooth = (near + 1.0) / (size - repeats + 1) + 0.5 < (far + 1.0) / (size - equals + 1);
    }
    bool runs() const { return repeats > equals + (size - equals) / 10; }
};

// Whether a sample's bytes collide hardly more often than random ones do.
bool is_noise(const u8* values, size_t count) {
    constexpr size_t SAMPLE = 256;
    if (count < 8 * SAMPLE) return false;
    u16 seen[256] = {};
    size_t collisions = 0, step = (count / SAMPLE - 1) | 1;
    for (size_t k = 0; k < SAMPLE; k++) collisions += seen[values[k * step]]++;
    return collisions < SAMPLE * SAMPLE / 512 * 3 / 2;
}

// The decimals that suit a sample of float64, if any save more than a byte each.
std::optional<Decimals> find_decimals(const u64* values, size_t count) {
    constexpr int SAMPLE = 16;
    std::array<u64, SAMPLE> sample;
    int singles = 0;
    for (int k = 0; k < SAMPLE; k++) {
        sample[k] = values[(2 * k + 1) * count / (2 * SAMPLE)];
        singles += !(sample[k] << 35);
    }
    std::optional<Decimals> best;
    int most = SAMPLE * 8, bits_each = singles == SAMPLE ? 32 : 52;
    for (int places = 0; places < 16; places++) {
        Decimals decimals(places, singles == SAMPLE);
        int saved = 0;
        for (u64 bits : sample) {
            i64 whole = decimals.nearest(bits);
            bool near = whole && decimals.error(bits) + 2 <= 4;
            saved += (near ? bits_each : 0) - int(std::bit_width(u64(std::abs(whole))));
        }
        if (saved > most) best = decimals, most = saved;
    }
    return best;
}

class Encoder {
public:
    Output out;

    // All forms compete if `search`, and otherwise only in fields whose habit has stopped serving.
    void section(const Section& section, const u8* data, std::vector<Habit>& habits, bool search) {
        size_t fields = section.widths.size(), rows = section.rows();
        out.number(section.groups), out.number(section.lanes), out.number(fields);
        u8* logs = out.grow(bytes_for(2 * fields));
        std::fill_n(logs, bytes_for(2 * fields), 0);
        for (size_t i = 0; i < fields; i++) logs[i / 4] |= std::countr_zero(section.widths[i]) << i % 4 * 2;
        // The slots of the first rows of the last few fields.
        Scratch<u16> recent(search ? KEY_FIELDS * KEY_ROWS : 0);
        for (size_t field = 0; field < fields; field++)
            with_width(section.widths[field], [&]<class T>(T) {
                // Only the loops over bytes read past the end, so wider items can be read where they are.
                bool in_place =
                    fields == 1 && sizeof(T) > 1 && reinterpret_cast<uintptr_t>(data) % sizeof(T) == 0;
                Scratch<T> gathered(in_place ? 0 : rows);
                if (!in_place) section.gather(data, field, gathered);
                const T* values = in_place ? reinterpret_cast<const T*>(data) : gathered;
                auto follow_key = [&](size_t back) {
                    Scratch<u16> slots(rows);
                    if (back) section.slots(data, field - back, slots);
                    else own_slots<T>(values, rows, slots);
                    follow<T>(values, rows, back, slots);
                };
                Habit& habit = habits[field];
                size_t start = out.size;
                if (!search && habit.rows) {
                    if (habit.form == Form::follow) follow_key(habit.back);
                    else column<T>(values, rows, ALL, 1, habit.form);
                    if ((out.size - start) * habit.rows <= (habit.bytes * 5 / 4 + 16) * rows) return;
                    out.size = start;
                }
                Contest contest(out);
                contest.enter(0, [&] { column<T>(values, rows, ALL, 1); });
                std::optional<size_t> back =
                    habit.form == Form::follow ? std::optional(habit.back) : std::nullopt;
                size_t time = price(Form::follow, rows);
                if (search) {
                    size_t head = std::min(rows, KEY_ROWS);
                    if (rows >= GLANCE && contest.best > 2 * time)
                        back = find_key<T>(values, head, recent, field);
                    std::transform(values, values + head, recent + field % KEY_FIELDS * KEY_ROWS, slot_of);
                }
                if (back) contest.enter(time, [&] { follow_key(*back); });
                habit = {Form(out.data()[start] >> 4), back.value_or(0), out.size - start, rows};
            });
    }

private:
    // With a `habit`, no other form that depends on the order of the items is tried.
    template <class T>
    void column(const T* values, size_t count, int tries, int depth, std::optional<Form> habit = {}) {
        if (!count) return;
        if (!std::memcmp(values, values + 1, (count - 1) * sizeof(T)))
            return out.tag(Form::constant), out.item(values[0]);
        bool orderless = habit == Form::planes || habit == Form::huffman || habit == Form::packed;
        if (count < 4 || depth + 3 > MOST_DEPTH || !tries || orderless)
            return unordered(values, count, depth);
        Glance<T> glance(values, count);
        Contest contest(out);
        auto enter = [&](Form form, bool likely, auto write) {
            if (habit ? form == *habit : likely) contest.enter(price(form, count), write);
        };
        int below = depth + 1;
        if constexpr (sizeof(T) == 8)
            if (auto found = tries & DECIMAL ? find_decimals(values, count) : std::nullopt)
                enter(found->single ? Form::single : Form::decimal, true,
                      [&] { decimal(values, count, *found, below); });
        tries &= ~DECIMAL;
        // A glance sees no runs among a few outliers, but they cost little to try.
        bool mostly_runs = tries & REPEAT && glance.repeats > glance.size * 7 / 8;
        enter(Form::repeat, mostly_runs || (tries & REPEAT && glance.runs()),
              [&] { repeat(values, count, tries & ~REPEAT, below); });
        enter(Form::delta, tries & DELTA && glance.smooth && !mostly_runs,
              [&] { delta(values, count, below); });
        if constexpr (sizeof(T) > 1)
            enter(Form::common, tries & COMMON && glance.equals > glance.size / 20,
                  [&] { common(values, count, glance.commonest, tries & ~COMMON, below); });
        if (!habit || contest.best == SIZE_MAX) contest.enter(0, [&] { unordered(values, count, depth); });
    }

    // The forms that take no notice of the order of the items.
    template <class T>
    void unordered(const T* values, size_t count, int depth) {
        out.tag(Form::planes);
        Scratch<u8> room(sizeof(T) * count);
        vectorized([=, planes = room.data] {
            const u8* from = reinterpret_cast<const u8*>(values);
#pragma GCC ivdep
            for (size_t i = 0; i < count; i++)
                for (size_t k = 0; k < sizeof(T); k++) planes[k * count + i] = from[i * sizeof(T) + k];
        });
        for (size_t k = 0; k < sizeof(T); k++) {
            const u8* plane = room + k * count;
            if (k + 1 < sizeof(T) && is_noise(plane, count)) packed(plane, count, 0, 8);
            else column(plane, count, k && count >= FEW ? REPEAT : 0, depth + 1);
        }
    }

    void unordered(const u8* values, size_t count, int depth) {
        if (count < FEW || depth == MOST_DEPTH) {
            auto [least, most] = std::minmax_element(values, values + count);
            return packed(values, count, *least, std::bit_width(u8(*most - *least)));
        }
        Histogram histogram(values, count);
        int bits = std::bit_width(u8(histogram.most - histogram.least));
        size_t usual = histogram.counts[histogram.commonest], plain = 2 + bytes_for(count * bits);
        Contest contest(out);
        // A Huffman code spends a whole bit on even the commonest value.
        if (usual > count * 2 / 3 && depth + 3 <= MOST_DEPTH)
            contest.enter(price(Form::common, count),
                          [&] { common(values, count, histogram.commonest, 0, depth + 1); });
        if (contest.best <= count / 8) return;
        Huffman code(histogram, count);
        size_t time = price(Form::huffman, count);
        if (code.bytes < SIZE_MAX && code.bytes + time < std::min(contest.best, plain))
            contest.enter(time, [&] { huffman(code, histogram.least, values, count, depth + 1); });
        if (plain < contest.best) contest.enter(0, [&] { packed(values, count, histogram.least, bits); });
    }

    void packed(const u8* values, size_t count, u8 base, int bits) {
        out.tag(Form::packed, bits);
        if (bits == 8) return out.put(values, count);
        out.item(base);
        pack(values, count, base, bits, out.grow(bytes_for(count * bits)));
    }

    void huffman(const Huffman& code, u8 base, const u8* values, size_t count, int depth) {
        u8 lengths[256 + SLACK] = {};
        code.find_lengths(lengths);
        out.tag(Form::huffman, code.low_bits), out.item(base), out.item(u8(code.symbols() - 1));
        column<u8>(lengths, code.symbols(), 0, depth);
        code.write(lengths, values, count, out);
    }

    template <class T>
    void delta(const T* values, size_t count, int depth) {
        Scratch<T> steps(count);
        for (size_t i = 1; i < count; i++) steps[i] = T(values[i] - values[i - 1] + BIAS<T>);
        steps[0] = steps[1];  // a step that is sure to be a usual one, if any is
        out.tag(Form::delta), out.item(T(values[0] - steps[0] + BIAS<T>));
        column<T>(steps, count, COMMON, depth);
    }

    void decimal(const u64* values, size_t count, Decimals decimals, int depth) {
        out.tag(decimals.single ? Form::single : Form::decimal, decimals.places);
        Scratch<u64> part(count);
        for (size_t i = 0; i < count; i++) part[i] = u64(decimals.nearest(values[i])) + BIAS<u64>;
        column<u64>(part, count, ALL & ~DECIMAL, depth);
        for (size_t i = 0; i < count; i++) part[i] = decimals.error(values[i]) + BIAS<u64>;
        column<u64>(part, count, COMMON, depth);
    }

    template <class T>
    void common(const T* values, size_t count, T usual, int tries, int depth) {
        out.tag(Form::common), out.item(usual);
        Scratch<u8> missed(count);
        std::transform(values, values + count, missed.data, [usual](T value) { return value != usual; });
        misses(values, count, missed, tries, depth);
    }

    template <class T>
    void repeat(const T* values, size_t count, int tries, int depth) {
        out.tag(Form::repeat);
        Scratch<u8> missed(count);
        missed[0] = 1;
        std::transform(values + 1, values + count, values, missed + 1, std::not_equal_to<T>());
        misses(values, count, missed, tries, depth);
    }

    template <class T>
    void follow(const T* values, size_t count, size_t back, const u16* slots) {
        out.tag(Form::follow), out.number(back);
        Scratch<u8> missed(count);
        guess_by_slots(values, count, slots, missed);
        misses(values, count, missed, ALL, 2);
    }

    // Guesses that each value is the last one that had its slot. Returns how often that is wrong.
    template <class T>
    static size_t guess_by_slots(const T* values, size_t count, const u16* slots, u8* missed) {
        Scratch<T> room(SLOTS);
        T* seen = room;
        std::fill_n(seen, SLOTS, 0);
        size_t wrong = 0;
        for (size_t i = 0; i < count; i++) {
            T value = values[i], *guess = seen + slots[i];
            bool differs = *guess != value;
            *guess = value, missed[i] = differs, wrong += differs;
        }
        return wrong;
    }

    template <class T>
    static void own_slots(const T* values, size_t count, u16* slots) {
        slots[0] = slot_of(0);
        std::transform(values, values + count - 1, slots + 1, slot_of);
    }

    // How many fields back the best key is, or 0 for the value before. It must beat plain repeats.
    template <class T>
    static std::optional<size_t> find_key(const T* values, size_t count, const u16* recent, size_t field) {
        size_t changes = 0;
        for (size_t i = 1; i < count; i++) changes += values[i] != values[i - 1];
        size_t fewest = changes - std::min(changes, count / 10);
        std::optional<size_t> best;
        Scratch<u8> missed(count);
        Scratch<u16> own(count);
        own_slots(values, count, own);
        for (size_t back = 0; back <= std::min(field, KEY_FIELDS); back++) {
            const u16* slots = back ? recent + (field - back) % KEY_FIELDS * KEY_ROWS : own;
            size_t wrong = guess_by_slots(values, count, slots, missed);
            if (wrong < fewest) fewest = wrong, best = back;
        }
        return best;
    }

    // Writes where a guess is wrong, and the values there.
    template <class T>
    void misses(const T* values, size_t count, const u8* missed, int tries, int depth) {
        Scratch<u8> bits(bytes_for(count));
        mark(missed, count, 1, bits);
        size_t wrong = count_marked(bits, count);
        mask(bits, count, wrong, depth);
        Scratch<T> rest(count);
        if constexpr (sizeof(T) == 1) select(values, count, bits, true, rest);
        else each_marked(bits, count, [values, next = rest.data](size_t i) mutable { *next++ = values[i]; });
        column<T>(rest, wrong, tries, depth);
    }

    void mask(const u8* bits, size_t count, size_t ones, int depth) {
        size_t words = (count + 63) / 64;
        Scratch<u64> changed(words);
        const u8* listed = reinterpret_cast<const u8*>(changed.data);
        for (u64 i = 0, carry = 0; i < words; i++) {
            u64 word = load<u64>(bits + 8 * i);
            changed[i] = word ^ (word << 1 | carry), carry = word >> 63;
        }
        size_t edges = count_marked(listed, count), size = std::min({ones, count - ones, edges});
        MaskForm form = size == ones ? MaskForm::ones : size == edges ? MaskForm::edges : MaskForm::zeros;
        if (form == MaskForm::ones) listed = bits;
        if (form == MaskForm::zeros)
            for (size_t i = 0; i < words; i++) changed[i] = ~load<u64>(bits + 8 * i);
        Contest contest(out);
        contest.enter(0, [&] { out.item(MaskForm::bits), out.put(bits, bytes_for(count)); });
        if (size > count * 3 / 10 || count < 2 * FEW) return;
        contest.enter(size / 32, [&] {
            Scratch<u16> gaps(size);
            each_marked(listed, count, [next = gaps.data, from = size_t(0)](size_t i) mutable {
                *next++ = u16(i - from), from = i + 1;
            });
            out.item(form), out.number(size);
            column<u16>(gaps, size, 0, depth);
        });
    }
};

// Some of each block: at most `groups` groups of the section's shape.
struct Part {
    size_t groups;
    Section section;
    std::vector<Habit> habits;
};

// `parts` holds, for each: its most groups, its lanes, its count of fields and their widths.
std::vector<Part> read_parts(Span<const i64> parts) {
    std::vector<Part> found;
    auto add = [&](size_t groups, size_t lanes, std::vector<u8> widths) {
        found.push_back({groups, Section(lanes, widths), std::vector<Habit>(widths.size())});
    };
    for (size_t at = 0; at < parts.size; at += 3 + parts[at + 2]) {
        require(fits(at, 3, parts.size) && fits(at + 3, parts[at + 2], parts.size), "a part is cut short");
        add(parts[at], parts[at + 1], {&parts[at + 2] + 1, &parts[at + 2] + 1 + parts[at + 2]});
    }
    add(SIZE_MAX, 1, {1});  // whatever is left
    return found;
}

// Puts the blocks data[bounds[i]:bounds[i + 1]] back to back in `out`, and where each ends in `ends`.
// A block that would not shrink by a sixteenth is copied, as that is faster to read.
void entropy_encode(Span<const u8> data, Span<const i64> bounds, Span<const i64> shapes, Span<u8> out,
                    Span<i64> ends) {
    require(bounds.size == ends.size + 1, "there must be one more bound than blocks");
    std::vector<Part> parts = read_parts(shapes);
    nb::gil_scoped_release released;
    Encoder encoder;
    for (size_t i = 0, end = 0; i < ends.size; ends[i++] = i64(end)) {
        size_t size = u64(bounds[i + 1]) - u64(bounds[i]), done = 0;
        require(fits(bounds[i], size, data.size) && fits(end, size, out.size),
                "a block lies outside its buffer");
        const u8* block = data.data + bounds[i];
        encoder.out.size = 0;
        for (auto& [most, section, habits] : parts) {
            size_t left = std::min(most, (size - done) / section.starts.back());
            size_t widest = *std::max_element(section.widths.begin(), section.widths.end());
            size_t room = std::max<size_t>(std::min(MOST_ROWS, SECTION_BYTES / widest) / section.lanes, 1);
            for (bool search = i % BLOCKS_FOR_A_CONTEST == 0; left; left -= section.groups, search = false) {
                size_t sections = (left + room - 1) / room;
                section.groups = (left + sections - 1) / sections;
                encoder.section(section, block + done, habits, search);
                done += section.bytes();
            }
        }
        size_t length = encoder.out.size < size - size / 16 ? encoder.out.size : size;
        std::copy_n(length < size ? encoder.out.data() : block, length, out.data + end);
        end += length;
    }
}

}  // namespace
}  // namespace entropy

KERNELS(m) {
    m.def("entropy_encode", entropy::entropy_encode, "data"_a, "bounds"_a, "parts"_a, "out"_a, "ends"_a);
}
