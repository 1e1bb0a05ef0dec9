// Writing scaled pages: each column is surveyed, and takes the cheapest form that holds it to the bit.
#include <numeric>
#include <optional>

#include "dispatch.hpp"
#include "tiles/scaled/meta.hpp"

namespace {

using namespace scaled;

constexpr size_t CHUNK = 512, SAMPLE = 256, MOST_LISTED = 1 << 16;

u64 bits_of(double value) { return std::bit_cast<u64>(value); }

// How many bytes of a row, in the pool, are worth one on disk, and a look-up in place of arithmetic.
struct Prices {
    double disk, look_up;
};

// One column's values, which lie side by side.
struct Values {
    const u8* data;
    size_t rows;
    Number number;

    // False if a double does not hold one of them exactly.
    bool read(size_t first, size_t count, double* to) const {
        bool exact = true;
        with_number(number, [&]<class T>(T) {
            vectorized([&, from = data + first * sizeof(T)] {
                int lost = 0;
                for (size_t i = 0; i < count; ++i) {
                    T value = load<T>(from + i * sizeof(T));
                    to[i] = double(value);
                    if constexpr (std::is_same_v<T, float>)  // a signalling NaN would turn quiet
                        lost |= value != value && !(std::bit_cast<u32>(value) & 1 << 22);
                    else if constexpr (std::is_integral_v<T>) lost |= std::abs(to[i]) >= MAX_WHOLE;
                }
                exact = !lost;
            });
        });
        return exact;
    }

    // Calls f(values, count, first row) until it returns false.
    template <class F>
    bool each_chunk(F&& f) const {
        double chunk[CHUNK];
        for (size_t first = 0; first < rows; first += CHUNK) {
            size_t count = std::min(CHUNK, rows - first);
            if (!read(first, count, chunk) || !f(chunk, count, first)) return false;
        }
        return true;
    }
};

// Distinct values, told apart by their bits.
class Tally {
    std::vector<u32> slots = std::vector<u32>(64);  // a position in `entries`, plus one
    int shift = 58;

    u32& slot(u64 bits) {
        size_t at = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15 >> shift;
        while (slots[at] && bits_of(entries[slots[at] - 1].value) != bits) at = (at + 1) & (slots.size() - 1);
        return slots[at];
    }
    void index() {
        std::ranges::fill(slots, 0);
        for (size_t i = 0; i < entries.size(); ++i) slot(bits_of(entries[i].value)) = i + 1;
    }

public:
    struct Entry {
        double value;
        u32 count;
    };
    std::vector<Entry> entries;

    void add(double value) {
        u32& found = slot(bits_of(value));
        if (found) return void(++entries[found - 1].count);
        entries.push_back({value, 1});
        found = entries.size();
        if (4 * entries.size() > slots.size()) slots.resize(4 * slots.size()), shift -= 2, index();
    }
    u32 position(double value) { return slot(bits_of(value)) - 1; }

    template <class Key>
    void sort(Key key) {
        std::ranges::sort(entries, {}, key);
        index();
    }
};

// Ascends with the values, and tells all bit patterns apart.
i64 rank_of(double value) {
    i64 bits = bits_of(value);
    return bits ^ i64(u64(bits >> 63) >> 1);
}

struct Scale {
    double ten;
    bool single;

    // The value's integer, or NaN if that would not give it back.
    [[gnu::always_inline]] double whole(double value) const {
        double n = (value * ten + ROUNDER) - ROUNDER, back = n / ten, rounded = float(back);
        bool same = bits_of(single ? rounded : back) == bits_of(value);
        return same & (std::abs(n) < MAX_WHOLE / 2) ? n : NAN;
    }
    void wholes(const double* values, size_t count, double* to) const {
        vectorized([=, scale = *this] {
            for (size_t i = 0; i < count; ++i) to[i] = scale.whole(values[i]);
        });
    }
};

struct Plan {
    Column column{};
    Tally list;

    Scale scale() const { return {TENS[column.power], column.form == Form::single}; }

    // `whole` is what its scale makes of the value.
    u64 code(double value, double whole) {
        if (column.form == Form::floats)
            return column.width == 8 ? bits_of(value) : std::bit_cast<u32>(float(value));
        if (column.form == Form::listed || whole != whole) return list.position(value);
        return i64(column.step == 1 ? whole - column.base : (whole - column.base) / column.step);
    }
};

// The power of ten for which a sample takes the fewest bits, if few of its values are then exceptions.
std::optional<Column> guess_scale(const Values& values) {
    Tally sample;
    for (size_t i = 0, count = std::min(SAMPLE, values.rows); i < count; ++i) {
        double value;
        values.read((i * values.rows + i * i % 97 * values.rows / 97) / count, 1, &value);
        if (std::isfinite(value)) sample.add(value);
    }
    std::optional<Column> best;
    double least = INFINITY, total = 0;
    for (auto entry : sample.entries) total += entry.count;
    for (int power = 0; power <= MAX_POWER && 3.3 * power < least; ++power)
        for (Form form : {Form::decimal, Form::single}) {
            double missed = 0;
            Scale scale{TENS[power], form == Form::single};
            for (auto entry : sample.entries)
                if (std::isnan(scale.whole(entry.value)) && 8 * (missed += entry.count) > total) break;
            double bits = 3.3 * power + 0.1 * scale.single + (missed ? 1 + 128 * missed / total : 0);
            if (8 * missed > total || bits >= least) continue;
            least = bits, best = Column{};
            best->form = form, best->power = power;
        }
    return best;
}

std::optional<Plan> as_list(const Values& values, size_t most) {
    Plan plan;
    bool fits = values.each_chunk([&](const double* chunk, size_t count, size_t) {
        for (size_t i = 0; i < count; ++i) plan.list.add(chunk[i]);
        return plan.list.entries.size() <= most;
    });
    if (!fits) return {};
    u32 count = plan.list.entries.size();
    plan.column = {u8(count == 1 ? 0 : count <= 256 ? 1 : 2), Form::listed, 0, 0, 0, count, 0, 0, 0};
    plan.list.sort([](auto entry) { return rank_of(entry.value); });
    return plan;
}

std::optional<Plan> as_decimals(const Values& values) {
    auto guess = guess_scale(values);
    if (!guess) return {};
    Plan plan{*guess, {}};
    double least = INFINITY, greatest = -INFINITY, origin = NAN, step = 0, wholes[CHUNK];
    bool fits = values.each_chunk([&](const double* chunk, size_t count, size_t) {
        plan.scale().wholes(chunk, count, wholes);
        for (size_t i = 0; i < count; ++i) {
            double n = wholes[i];
            if (n != n) {
                plan.list.add(chunk[i]);
                continue;
            }
            least = std::min(least, n), greatest = std::max(greatest, n);
            if (step == 1) continue;
            if (origin != origin) origin = n;
            double gap = n - origin;
            if (gap && (!step || ((gap / step + ROUNDER) - ROUNDER) * step != gap))
                step = std::gcd(i64(step), i64(gap));
        }
        return plan.list.entries.size() <= values.rows / 8 + 1;
    });
    if (!fits || least > greatest) return {};
    Column& column = plan.column;
    column.listed = plan.list.entries.size(), column.step = std::max(step, 1.0);
    column.base = least - column.listed * column.step;
    double last = (greatest - least) / column.step + column.listed;
    if (last >= 0x1p32 || column.base <= -MAX_WHOLE) return {};
    column.bits = std::bit_width(u64(last));
    column.width = last < 0x1p8 ? 1 : last < 0x1p16 ? 2 : 4;
    plan.list.sort([](auto entry) { return std::pair(-i64(entry.count), rank_of(entry.value)); });
    return last ? plan : as_list(values, 1);
}

std::optional<Plan> as_floats(const Values& values) {
    bool single = true;
    bool exact = values.each_chunk([&](const double* chunk, size_t count, size_t) {
        for (size_t i = 0; i < count && single; ++i) single = bits_of(float(chunk[i])) == bits_of(chunk[i]);
        return true;
    });
    if (!exact) return {};
    return Plan{{u8(single ? 4 : 8), Form::floats, 0, 0, 0, 0, 0, 0, 0}, {}};
}

// Of one row. On disk each byte of the codes takes about its entropy, and the list about half its size.
double cost_of(Plan& plan, const Tally& all, size_t rows, Prices prices) {
    const Column& column = plan.column;
    std::vector<u32> counts(256 * column.width);
    for (auto [value, count] : all.entries) {
        u64 code = plan.code(value, plan.scale().whole(value));
        for (size_t b = 0; b < column.width; ++b) counts[256 * b + (code >> 8 * b & 255)] += count;
    }
    double bits = 0, list = 8.0 * column.listed / rows;
    for (u32 count : counts) bits += count ? count * std::log2(double(rows) / count) : 0;
    bool looks_up = column.form == Form::listed && column.width;
    return column.width + list + prices.disk * (bits / 8 / rows + list / 2) + prices.look_up * looks_up;
}

std::optional<Plan> plan_of(const Values& values, Prices prices) {
    std::optional<Plan> best = as_decimals(values);
    if (!best || (best->column.width == 4 && best->column.listed > 1))
        if (auto floats = as_floats(values); !best || (floats && floats->column.width == 4))
            best = std::move(floats);
    if (!best || (best->column.width <= 1 && best->column.listed <= 1)) return best;
    // A longer list would take more room than its narrower codes could save.
    size_t most = std::min(std::max<size_t>(values.rows * best->column.width / 16, 1), MOST_LISTED);
    auto listed = as_list(values, most);
    if (!listed) return best;
    auto cost = [&](Plan& plan) { return cost_of(plan, listed->list, values.rows, prices); };
    return cost(*listed) < cost(*best) ? listed : best;
}

// The codes of one column, padded to whole groups with the last.
std::vector<u8> codes_of(const Values& values, Plan& plan) {
    size_t width = plan.column.width, padded = groups_of(values.rows) * GROUP_ROWS;
    std::vector<u8> codes(padded * width + sizeof(u64));
    double wholes[CHUNK] = {};
    u64 code = 0;
    values.each_chunk([&](const double* chunk, size_t count, size_t first) {
        if (plan.column.form <= Form::single) plan.scale().wholes(chunk, count, wholes);
        u8* to = codes.data() + first * width;
        for (size_t i = 0; i < count; ++i) store(to + i * width, code = plan.code(chunk[i], wholes[i]));
        return width > 0;
    });
    for (size_t i = values.rows; i < padded; ++i) store(codes.data() + i * width, code);
    return codes;
}

// Returns (the meta, the groups), or None if doubles do not hold the values, or a row would take over
// `most_bytes`.
nb::object write_scaled(Span<const u8> matrix, size_t cols, int number, double disk, double look_up,
                        double most_bytes) {
    size_t item = size_of(Number(number));
    require(cols && item > 1 && matrix.size && matrix.size % (cols * item) == 0, "bad matrix");
    size_t rows = matrix.size / item / cols, batch = std::min(cols, 64 / item), groups = groups_of(rows);
    std::vector<u8> meta(sizeof(Head) + cols * sizeof(Column));
    std::vector<std::vector<u8>> codes(cols);
    Head head{Number(number), {}, 0};
    auto plan_columns = [&] {
        nb::gil_scoped_release unlocked;
        std::vector<u8> turned(cols > 1 ? batch * rows * item : 0);
        for (size_t j = 0; j < cols; ++j) {
            if (cols > 1 && j % batch == 0)
                with_item_size(item, [&, count = std::min(batch, cols - j), to = turned.data()](auto item) {
                    for (size_t top = 0; top < rows; top += 64)
                        for (size_t k = 0; k < count; ++k)
                            for (size_t i = top, end = std::min(top + 64, rows); i < end; ++i)
                                std::memcpy(to + (k * rows + i) * item,
                                            matrix.data + (i * cols + j + k) * item, item);
                });
            Values values{cols > 1 ? &turned[j % batch * rows * item] : matrix.data, rows, Number(number)};
            std::optional<Plan> plan = plan_of(values, {disk, look_up});
            if (!plan) return false;
            plan->column.offset = head.group_bytes, plan->column.list = plan->column.listed ? meta.size() : 0;
            head.group_bytes += plan->column.width * GROUP_ROWS;
            store(&meta[sizeof(Head) + j * sizeof(Column)], plan->column);
            for (auto entry : plan->list.entries) {
                meta.resize(meta.size() + sizeof(double));
                store(&meta[meta.size() - sizeof(double)], entry.value);
            }
            double spent = double(head.group_bytes) / GROUP_ROWS + double(meta.size()) / rows;
            // The first columns of a wide table speak for the rest.
            if (spent >= most_bytes ||
                (j >= 63 && j >= cols / 8 && spent * cols > 1.5 * most_bytes * (j + 1)))
                return false;
            codes[j] = codes_of(values, *plan);
        }
        return true;
    };
    if (!plan_columns()) return nb::none();
    store(meta.data(), head);
    for (size_t j = 0; j < cols; ++j) {
        Column c = load<Column>(&meta[sizeof(Head) + j * sizeof(Column)]);
        meta.resize(std::max<size_t>(meta.size(), c.list + list_room(c) * sizeof(double)));
    }
    auto pages = nb::steal(PyBytes_FromStringAndSize(nullptr, groups * head.group_bytes));
    if (!pages) throw nb::python_error();
    {
        nb::gil_scoped_release unlocked;
        u8* data = reinterpret_cast<u8*>(PyBytes_AS_STRING(pages.ptr()));
        for (size_t top = 0; top < groups; top += 32)
            for (size_t j = 0; j < cols; ++j) {
                Column c = load<Column>(&meta[sizeof(Head) + j * sizeof(Column)]);
                for (size_t g = top, end = std::min(top + 32, groups); g < end; ++g)
                    for (size_t b = 0; b < c.width; ++b)
                        std::memcpy(data + g * head.group_bytes + c.offset + 8 * b,
                                    &codes[j][8 * (g * c.width + b)], 8);
            }
    }
    return nb::make_tuple(as_bytes(meta), pages);
}

}  // namespace

KERNELS(m) {
    m.def("write_scaled", write_scaled, "matrix"_a, "cols"_a, "number"_a, "disk"_a, "look_up"_a,
          "most_bytes"_a);
}
