// Batched reads of blocks from one file, and the system calls that Python does not expose.
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "storage/refs.hpp"

namespace {

constexpr size_t MAX_VECTORS = 1024;  // IOV_MAX on Linux and macOS
constexpr size_t MAX_RUN = 1 << 30;   // macOS takes the length of a hint as an int
// Below the read-ahead window, so the disk works while bytes are copied.
constexpr size_t READ_BYTES = 1 << 18;
constexpr int ENDS_EARLY = -1;

struct OpenFile {
    int fd;
    explicit OpenFile(const char* path) {
        do fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a FIFO in a file's place must not hang us
        while (fd < 0 && errno == EINTR);
    }
    OpenFile(const OpenFile&) = delete;
    ~OpenFile() {
        if (fd >= 0) close(fd);
    }
};

// The blocks that have any bytes, in the order in which they lie in the file.
std::vector<size_t> file_order(Span<const Ref> refs) {
    std::vector<size_t> order;
    order.reserve(refs.size);
    for (size_t i = 0; i < refs.size; i++)
        if (refs[i].length) order.push_back(i);
    auto before = [&](size_t a, size_t b) { return refs[a].offset < refs[b].offset; };
    if (!std::is_sorted(order.begin(), order.end(), before)) std::sort(order.begin(), order.end(), before);
    return order;
}

int read_fully(int fd, iovec* next, iovec* end, u64 position) {
    while (next != end) {
        ssize_t got = end - next == 1 ? pread(fd, next->iov_base, next->iov_len, off_t(position))
                                      : preadv(fd, next, int(end - next), off_t(position));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got ? errno : ENDS_EARLY;
        position += got;
        for (; next != end && size_t(got) >= next->iov_len; next++) got -= next->iov_len;
        if (got) *next = {static_cast<u8*>(next->iov_base) + got, next->iov_len - got};
    }
    return 0;
}

// Puts the stored bytes of block i at buffer[offsets[i]:], and checks each while it is still in the
// processor's cache. Returns 0, an errno or ENDS_EARLY; and the first block that fails its checksum, or -1.
std::pair<int, i64> read_checked(const char* path, Span<const Ref> refs, Span<u8> buffer,
                                 Span<const i64> offsets) {
    nb::gil_scoped_release released;
    OpenFile file(path);
    if (file.fd < 0) return {errno, -1};
    std::vector<size_t> order = file_order(refs);
    std::vector<iovec> run;
    size_t damaged =
        std::find_if(refs.begin(), refs.end(), [](const Ref& ref) { return !ref.length && ref.checksum; }) -
        refs.begin();
    for (size_t k = 0; k < order.size();) {
        size_t first = k;
        u64 start = refs[order[k]].offset, stop = start;
        run.clear();
        while (k < order.size() && refs[order[k]].offset == stop && run.size() < MAX_VECTORS &&
               stop - start < READ_BYTES) {
            size_t i = order[k++];
            u8* to = buffer.data + offsets[i];
            if (!run.empty() && static_cast<u8*>(run.back().iov_base) + run.back().iov_len == to)
                run.back().iov_len += refs[i].length;
            else run.push_back({to, refs[i].length});
            stop += refs[i].length;
        }
        if (int status = read_fully(file.fd, run.data(), run.data() + run.size(), start)) return {status, -1};
        for (size_t i : std::span(order).subspan(first, k - first))
            if (crc32c(buffer.data + offsets[i], refs[i].length) != refs[i].checksum)
                damaged = std::min(damaged, i);
    }
    return {0, damaged < refs.size ? i64(damaged) : -1};
}

nb::tuple read_ranges(nb::bytes path, Span<const Ref> refs, Span<u8> buffer, Span<const i64> offsets) {
    require(offsets.size == refs.size, "each block needs one offset");
    for (size_t i = 0; i < refs.size; i++) {
        require(fits(offsets[i], refs[i].length, buffer.size), "a block lies outside its buffer");
        if (!fits(refs[i].offset, refs[i].length, INT64_MAX)) return nb::make_tuple(ENDS_EARLY, -1);
    }
    auto [status, damaged] = read_checked(path.c_str(), refs, buffer, offsets);
    return nb::make_tuple(status, damaged);
}

// Only a hint, so errors are left for the read to report.
void advise_ranges(nb::bytes path, Span<const Ref> refs) {
    const char* name = path.c_str();
    nb::gil_scoped_release released;
    OpenFile file(name);
    if (file.fd < 0) return;
#if defined(RWF_NOWAIT)
    // Advice on cached files costs a tenth of reading them, so a few samples are tried first.
    bool cached = true;
    for (size_t i = 0; i < refs.size && cached; i += refs.size / 8 + 1) {
        u8 byte;
        iovec target{&byte, 1};
        cached = preadv2(file.fd, &target, 1, off_t(refs[refs.size - 1 - i].offset), RWF_NOWAIT) == 1;
    }
    if (cached) return;
#endif
    std::vector<size_t> order = file_order(refs);
    for (size_t k = 0; k < order.size();) {
        u64 start = refs[order[k]].offset, stop = start;
        while (k < order.size() && refs[order[k]].offset == stop && stop - start < MAX_RUN)
            stop += refs[order[k++]].length;
#if defined(POSIX_FADV_WILLNEED)
        posix_fadvise(file.fd, off_t(start), off_t(stop - start), POSIX_FADV_WILLNEED);
#elif defined(F_RDADVISE)
        radvisory range{off_t(start), int(stop - start)};
        fcntl(file.fd, F_RDADVISE, &range);
#endif
    }
}

// Does not wait, and so does not consume a write error that the later fsync must report.
void start_writeback([[maybe_unused]] int fd, [[maybe_unused]] i64 start, [[maybe_unused]] i64 length) {
#if defined(__linux__)
    nb::gil_scoped_release released;
    sync_file_range(fd, start, length, SYNC_FILE_RANGE_WRITE);
#endif
}

// (all in one segment, all stored as they are, bytes stored, a block that is stored larger than it is or -1):
// what picks the path of a read.
nb::tuple survey_refs(Span<const Ref> refs) {
    bool together = true, plain = true;
    u64 stored = 0;
    i64 grown = -1;
    for (const Ref& ref : refs) {
        together &= ref.base == refs[0].base && ref.nonce == refs[0].nonce;
        plain &= ref.codec == 0 && ref.length == ref.size;
        stored += ref.length;
        if (ref.length > ref.size) grown = &ref - refs.data;
    }
    return nb::make_tuple(together, plain, stored, grown);
}

}  // namespace

KERNELS(m) {
    m.def("read_ranges", read_ranges, "path"_a, "refs"_a, "buffer"_a, "offsets"_a);
    m.def("advise_ranges", advise_ranges, "path"_a, "refs"_a);
    m.def("start_writeback", start_writeback, "fd"_a, "start"_a, "length"_a);
    m.def("survey_refs", survey_refs, "refs"_a);
}
