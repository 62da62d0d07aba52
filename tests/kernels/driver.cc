// Runs the CPU kernel without XLA, so that it can be built for another processor.
//
// Usage: driver PATH ROWS SIZE. Reads ROWS x SIZE values of each format in turn from standard
// input, and writes their Adasum to standard output.
#include <cstdio>
#include <cstdlib>

#include "cpu.cc"
#include "simd_baseline.cc"
#include "simd_neon.cc"

int main(int, char** arguments) {
  using namespace fnpar;
  const int rows = atoi(arguments[2]), size = atoi(arguments[3]);
  for (const VectorPath* path : VectorPaths()) {
    if (strcmp(path->name, arguments[1]) != 0) continue;
    for (Format format : {kF32, kBF16, kF16, kF64}) {
      const size_t bytes = size * Width(format);
      std::vector<char> input(rows * bytes), result(bytes);
      if (fread(input.data(), bytes, rows, stdin) != static_cast<size_t>(rows)) return 1;
      Problem problem{{{format, rows, 0, 0, size, result.data()}}, {}, rows};
      for (int row = 0; row < rows; ++row) problem.rows.push_back(&input[row * bytes]);
      RunOnCpu(problem, *path, Pool{});
      fwrite(result.data(), 1, bytes, stdout);
    }
    return 0;
  }
  return 1;
}
