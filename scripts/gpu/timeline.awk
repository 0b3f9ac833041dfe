# Summarizes the last whole step in a log of libkbit_timeline.so that is sorted by end time.
#
# A step starts with the RopeTable kernel, which each forward pass runs once. Kernels overlap, so
# each is charged only for the time after the previous one ended.
BEGIN { FS = "\t" }

NF == 4 {
  name = substr($4, 1, 60)
  # kbit's kernels are one template, and go by the type of their argument.
  if (match($4, /PFvRKNS0_[0-9]+/))
    name = substr($4, RSTART + RLENGTH, substr($4, RSTART + 9, RLENGTH - 9) + 0)
  ++rows
  starts[rows] = $1
  ends[rows] = $2
  keys[rows] = name " [" $3 "]"
  if (name == "RopeTable") {
    first = after
    after = rows
  }
}

END {
  if (first < 2) {
    print "the timeline holds no whole step among its " rows + 0 " kernels"
    exit 1
  }
  for (i = first; i < after; ++i) {
    gap = starts[i] > ends[i - 1] ? starts[i] - ends[i - 1] : 0
    idle += gap
    busy[keys[i]] += ends[i] - ends[i - 1] - gap
    ++calls[keys[i]]
  }
  total = ends[after - 1] - ends[first - 1]
  printf "step: %.0f us, %d kernels, %.1f%% idle\n", total / 1000, after - first, 100 * idle / total
  fflush()
  largest = "sort -rn | head -n 30"
  for (key in busy) {
    printf "%5.1f%% %5d x %9.1f us  %s\n", 100 * busy[key] / total, calls[key],
      busy[key] / calls[key] / 1000, key | largest
  }
  close(largest)
}
