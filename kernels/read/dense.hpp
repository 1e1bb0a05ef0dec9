// Walking the tasks of a read of dense tiles.
#pragma once

#include "tiles/tile.hpp"

// Calls f(row in the page, count, position) for each stretch of a task's rows that is consecutive
// both in the page and in the result.
template <class F>
void each_stretch(const Axis& axis, const Task& task, const Page& page, i64 tile_start, F&& f) {
    require(task.begin >= 0 && task.end <= axis.count, "bad task");
    Positions all{task.begin, task.end};
    Span<const Positions> runs = axis.runs.data ? axis.runs : Span<const Positions>{&all, 1};
    auto run =
        std::partition_point(runs.begin(), runs.end(), [&](Positions r) { return r.end <= task.begin; });
    for (; run != runs.end() && run->begin < task.end; ++run)
        for (i64 p = std::max(run->begin, task.begin), end = std::min(run->end, task.end), n; p < end;
             p += n) {
            n = axis.consecutive() ? end - p : 1;
            while (p + n < end && axis.at(p + n) == axis.at(p) + n &&
                   axis.out(p + n) == axis.out(p) + n * axis.stride)
                ++n;
            i64 row = axis.at(p) - tile_start - page.row;
            require(fits(row, n, page.rows), "a row falls outside its page");
            f(size_t(row), size_t(n), p);
        }
}

// Calls f(tile, reader, box, first task, last task + 1) for each tile that the tasks name.
template <class F>
void each_tile(const Held& tiles, const Boxes& boxes, Span<const Task> tasks, F&& f) {
    for (size_t begin = 0, end; begin < tasks.size; begin = end) {
        for (end = begin + 1; end < tasks.size && tasks[end].tile == tasks[begin].tile;) ++end;
        Tile tile = held_tile(tiles, tasks[begin].tile);
        Box box = boxes[tasks[begin].tile];
        check_shape(tile, box, boxes.rank);
        f(tile, *Readers<DenseReader>::of(tile), box, begin, end);
    }
}
