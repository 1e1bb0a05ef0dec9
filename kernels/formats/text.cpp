// Text formats: a parser for LIBSVM, and quick looks at blocks of numbers.
#include <bit>
#include <charconv>
#include <functional>
#include <string_view>
#include <tuple>
#include <utility>

#include "binding.hpp"

namespace {

using Field = std::string_view;

struct Refusal {
    const char* cause;
    Field field;
};

Field without_plus(Field text) {
    return text.size() > 1 && text[0] == '+' && text[1] != '-' ? text.substr(1) : text;
}

bool to_integer(Field text, i64& out) {
    text = without_plus(text);
    auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), out);
    return error == std::errc() && end == text.data() + text.size();
}

// Python's own conversion is exact and ignores the locale, and libc++ has no from_chars for floats.
// It stops at the separator that follows every field.
bool to_real(Field text, double& out) {
    if (i64 whole; to_integer(text, whole) && whole != 0) {  // "-0" keeps its sign
        out = double(whole);
        return true;
    }
    char* end;
    out = PyOS_string_to_double(text.data(), &end, nullptr);
    if (end == text.data()) PyErr_Clear();
    return !text.empty() && end == text.data() + text.size();
}

struct Rows {
    std::vector<i64> lines, label_counts, entry_counts, qids, indices;
    std::vector<u8> has_qid;
    std::vector<double> labels, values;

    void add_labels(Field field) {
        for (size_t start = 0; start <= field.size();) {
            size_t stop = std::min(field.find(',', start), field.size());
            if (!to_real(field.substr(start, stop - start), labels.emplace_back()))
                throw Refusal{"is not a label, or labels joined by commas", field};
            start = stop + 1;
        }
    }

    void add_pair(Field field, size_t colon) {
        Field key = field.substr(0, colon), value = field.substr(colon + 1);
        if (key == "qid") {
            if (has_qid.back() || !to_integer(value, qids.back()))
                throw Refusal{"is not the line's only qid, as a 64-bit integer", field};
            has_qid.back() = 1;
            return;
        }
        if (i64& index = indices.emplace_back();
            !to_integer(key, index) || index < 0 || index >= i64(1) << 62)
            throw Refusal{"needs an index from 0 to 2**62 before its colon", field};
        if (!to_real(value, values.emplace_back())) throw Refusal{"needs a number after its colon", field};
    }

    void sort_from(size_t first, Field line) {
        auto begin = indices.begin() + first;
        if (std::adjacent_find(begin, indices.end(), std::greater_equal<>()) == indices.end()) return;
        std::vector<std::pair<i64, double>> pairs;
        for (size_t i = first; i < indices.size(); i++) pairs.emplace_back(indices[i], values[i]);
        std::sort(pairs.begin(), pairs.end(), [](auto& a, auto& b) { return a.first < b.first; });
        for (size_t i = first; i < indices.size(); i++) std::tie(indices[i], values[i]) = pairs[i - first];
        if (std::adjacent_find(begin, indices.end()) != indices.end())
            throw Refusal{"has an index twice", line};
    }

    void add_line(Field line, i64 number) {
        auto blank = [&](size_t at) { return line[at] == ' ' || line[at] == '\t'; };
        size_t first_label = labels.size(), first_entry = indices.size(), fields = 0;
        for (size_t at = 0; at < line.size(); at++) {
            if (blank(at)) continue;
            size_t start = at, colon = Field::npos;
            for (; at < line.size() && !blank(at); at++)
                if (line[at] == ':' && colon == Field::npos) colon = at - start;
            Field field = line.substr(start, at - start);
            if (!fields++) lines.push_back(number), qids.push_back(0), has_qid.push_back(0);
            if (colon != Field::npos) add_pair(field, colon);
            else if (fields == 1) add_labels(field);
            else throw Refusal{"is not of the form index:value", field};
        }
        if (!fields) return;
        sort_from(first_entry, line);
        label_counts.push_back(labels.size() - first_label);
        entry_counts.push_back(indices.size() - first_entry);
    }
};

// The rows of whole lines that are numbered from `number`, with indices sorted.
// A bad line gives (number, cause, field).
nb::tuple parse_libsvm(Span<const char> block, i64 number) {
    Field text(block.data, block.size);
    require(text.ends_with('\n'), "a block must end with its last line");
    Rows rows;
    try {
        for (size_t start = 0; start < text.size(); number++) {
            Field line = text.substr(start, text.find('\n', start) - start);
            rows.add_line(line.substr(0, line.find('#')), number);
            start += line.size() + 1;
        }
    } catch (const Refusal& refusal) {
        return nb::make_tuple(number, refusal.cause, nb::bytes(refusal.field.data(), refusal.field.size()));
    }
    return nb::make_tuple(as_bytes(rows.lines), as_bytes(rows.label_counts), as_bytes(rows.entry_counts),
                          as_bytes(rows.qids), as_bytes(rows.indices), as_bytes(rows.labels),
                          as_bytes(rows.values), as_bytes(rows.has_qid));
}

// 64 bytes of text as one bit each, for every kind of character in a plain number.
struct Kinds {
    u64 digit, blank, newline, sign, point, exponent, other;

    explicit Kinds(const u8* text) {
        u8 codes[64];
        for (int i = 0; i < 64; i++) {
            u8 c = text[i];
            auto as = [](bool is, u8 code) { return u8(-u8(is) & code); };
            codes[i] = as(u8(c - '0') < 10, 1) | as(c == ' ', 2) | as(c == '\t', 2) | as(c == '\n', 3) |
                       as(c == '-', 4) | as(c == '+', 4) | as(c == '.', 5) | as(u8(c | 0x20) == 'e', 6);
        }
        u64 bits[3] = {};
        for (int word = 0; word < 8; word++)
            for (int bit = 0; bit < 3; bit++) {
                u64 lowest = load<u64>(codes + 8 * word) >> bit & 0x0101010101010101;
                // Gathers the eight into one byte.
                bits[bit] |= lowest * 0x0102040810204080 >> 56 << 8 * word;
            }
        auto [a, b, c] = bits;
        digit = a & ~b & ~c, blank = ~a & b & ~c, newline = a & b, sign = ~a & ~b & c;
        point = a & c, exponent = b & c, other = ~(a | b | c);
    }
};

// Moves marked positions forward. Each use has its own, which carries over into the next 64 bytes.
struct Mover {
    u64 carry = 0;

    u64 next(u64 marks) { return marks << 1 | std::exchange(carry, marks >> 63); }

    // To the end of the run that each mark is in, where an addition's carry stops.
    u64 past(u64 run, u64 marks) {
        auto sum = static_cast<unsigned __int128>(marks) + run + carry;
        carry = u64(sum >> 64);
        return u64(sum) & ~run;
    }
};

// How many fields whole lines hold. It is -1 unless every field is all one number, which only with `reals`
// may have a point or an exponent, and with `indexed` each line opens with two fields of digits.
i64 count_plain_fields(Span<const u8> text, bool reals, bool indexed) {
    nb::gil_scoped_release unlocked;
    Mover gaps{1}, lines{1}, signs, points, exponents, fractions, powers, margins, indices[2], between;
    i64 fields = 0;
    u64 wrong = 0;
    u8 last[64];
    for (size_t at = 0; at < text.size; at += 64) {
        const u8* part = text.data + at;
        if (text.size - at < 64) {
            std::memset(last, '\n', 64);
            part = static_cast<u8*>(std::memcpy(last, part, text.size - at));
        }
        Kinds is(part);
        u64 gap = is.blank | is.newline, after_gap = gaps.next(gap),
            after_exponent = exponents.next(is.exponent);
        fields += std::popcount(after_gap & ~gap);
        wrong |= is.other | (reals ? 0 : is.point | is.exponent);
        wrong |= (is.sign & ~(after_gap | after_exponent)) | (signs.next(is.sign) & ~(is.digit | is.point));
        wrong |= after_exponent & ~(is.digit | is.sign);
        wrong |= fractions.past(is.digit, points.next(is.point)) & is.point;
        wrong |= powers.past(is.digit | is.sign, after_exponent) & ~gap;
        if (indexed) {
            u64 row = margins.past(is.blank, lines.next(is.newline)) & ~is.newline;
            u64 row_end = indices[0].past(is.digit, row), column = between.past(is.blank, row_end);
            wrong |=
                (row_end & ~is.blank) | (column & ~is.digit) | (indices[1].past(is.digit, column) & ~gap);
        }
    }
    return wrong ? -1 : fields;
}

// Copies rows of `width` fields to `out` with a line for each field, and returns how many rows there are.
// It is -1 if a row has another width, or if there are quotes or lone returns, which may hide where one ends.
i64 line_for_each_field(Span<const u8> text, u8 delimiter, size_t width, Span<u8> out) {
    require(text.size && text[text.size - 1] == '\n' && out.size == text.size,
            "a block must end with its last line");
    nb::gil_scoped_release unlocked;
    i64 rows = 0;
    for (const u8 *line = text.data, *end; line < text.end(); line = end + 1, ++rows) {
        end = static_cast<const u8*>(std::memchr(line, '\n', text.end() - line));
        u32 fields = 1;  // narrower than std::count's sum, so that it vectorizes well
        for (const u8* at = line; at < end; ++at) fields += *at == delimiter;
        if (fields != width) return -1;
    }
    u8 doubtful = 0;
    for (size_t i = 0; i + 1 < text.size; ++i)
        doubtful |= (text[i] == '"') | ((text[i] == '\r') & (text[i + 1] != '\n'));
    std::replace_copy(text.begin(), text.end(), out.data, delimiter, u8('\n'));
    return doubtful ? -1 : rows;
}

}  // namespace

KERNELS(m) {
    m.def("parse_libsvm", parse_libsvm, "block"_a, "number"_a);
    m.def("line_for_each_field", line_for_each_field, "text"_a, "delimiter"_a, "width"_a, "out"_a);
    m.def("count_plain_fields", count_plain_fields, "text"_a, "reals"_a, "indexed"_a);
}
