"""The calls of the differential test. Each module has `CALLS`: text with one Python expression to a line.

    x, y   (60, 7) float64      n   (60, 7) float64, with NaN and no row or column all NaN
    f      (60, 7) float32      i   (60, 7) int32, from -4 to 8       b   (60, 7) bool
    u      (60,) float64        v   (7,) float64                      k   (60,) int64, from 0 to 6
    t      (10, 6, 4) float64   A   a NumPy array like x, in every case

About half the cells are zero. A line that ends in `# dense` is not tried on sparse arrays.
"""
