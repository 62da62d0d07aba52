// Cuts the 1-bit quantizer into tasks for a team of threads.
//
// A matrix is cut into strips of columns, and a strip into chunks of rows whose height depends only
// on the matrix's shape. A column's sums are those of its chunks, added in order. A strip's second
// pass follows its first at once, and runs backwards, to find the most of it still in cache.
#include "one_bit.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace fnpar {
namespace {

constexpr int64_t kChunkValues = 1 << 17;
constexpr int kFold = 16;  // rows of a narrow matrix that are tallied as one, to fill the registers

int64_t Ceil(int64_t a, int64_t b) { return (a + b - 1) / b; }

uint32_t Level(double sum, double count) {
  const float mean = sum / std::max(count, 1.0);
  const float level = std::isnan(mean) ? std::numeric_limits<float>::quiet_NaN() : mean;
  uint32_t word;
  memcpy(&word, &level, sizeof word);
  return word;
}

class OneBitJob {
 public:
  OneBitJob(const OneBitProblem& problem, const VectorPath& path)
      : problem_(problem),
        path_(path),
        width_(std::min(problem.columns, kTallyLanes)),
        height_(kChunkValues / width_ / kWordBits * kWordBits),
        across_(Ceil(problem.columns, width_)),
        strips_(problem.matrices * across_),
        chunks_(Ceil(problem.rows, height_)),
        tallied_(chunks_ > 1 ? strips_ : 0),
        parts_(new double[tallied_.size() * chunks_ * 3 * width_]) {}

  void Run(const Pool& pool) {
    const int64_t values = problem_.matrices * problem_.rows * problem_.columns;
    const int workers = std::clamp<int64_t>(values / kChunkValues, 1, pool.workers);
    if (chunks_ > 1) {
      return team_->Run(pool, workers, strips_ * 2 * chunks_, [this](int64_t task, int) {
        SharedStrip(task / (2 * chunks_), task % (2 * chunks_));
      });
    }
    const int64_t batch = kChunkValues / (std::max<int64_t>(problem_.rows, 1) * width_);
    team_->Run(pool, workers, Ceil(strips_, batch), [&](int64_t task, int) {
      for (int64_t i = task * batch; i < std::min((task + 1) * batch, strips_); ++i) WholeStrip(i);
    });
  }

 private:
  void WholeStrip(int64_t strip) const {
    double part[3 * kTallyLanes];
    Tally(strip, 0, part);
    WriteLevels(strip, part);
    Pack(strip, 0);
  }

  // The steps tally each chunk and then pack each. Whoever tallies last writes the levels.
  void SharedStrip(int64_t strip, int64_t step) {
    if (step >= chunks_) {
      team_->Await([&] { return tallied_[strip] > chunks_; });
      return Pack(strip, 2 * chunks_ - 1 - step);
    }
    const int64_t size = 3 * width_;
    double* total = &parts_[strip * chunks_ * size];
    Tally(strip, step, total + step * size);
    if (++tallied_[strip] < chunks_) return;
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
      for (int64_t i = 0; i < size; ++i) total[i] += total[chunk * size + i];
    }
    WriteLevels(strip, total);
    ++tallied_[strip];
  }

  Patch Chunk(int64_t strip, int64_t chunk) const {
    const auto& [x, residual, result, message, matrices, rows, columns] = problem_;
    const int64_t top = chunk * height_, left = strip % across_ * width_;
    const int64_t at = (strip / across_ * rows + top) * columns + left;
    const int64_t height = std::min(height_, rows - top), width = std::min(width_, columns - left);
    return {x + at, residual + at, result + at, height, width, columns};
  }

  uint32_t* Message(int64_t strip) const {
    const int64_t words = MessageRows(problem_.rows) * problem_.columns;
    return problem_.message + strip / across_ * words + strip % across_ * width_;
  }

  // Writes a chunk's tallies to `part[3][width_]`.
  void Tally(int64_t strip, int64_t chunk, double* part) const {
    const Patch patch = Chunk(strip, chunk);
    const int64_t fold = width_ * kFold <= kTallyLanes ? kFold : 1, lanes = fold * width_;
    alignas(64) double tallies[3][kTallyLanes];
    for (double* tally : tallies) std::fill_n(tally, lanes, 0.0);
    const int64_t rows = patch.rows / fold, stride = patch.stride * fold, end = rows * stride;
    path_.tally({patch.x, patch.residual, patch.result, rows, patch.columns * fold, stride},
                tallies[0]);
    if (const int64_t rest = patch.rows % fold * width_) {
      path_.tally({patch.x + end, patch.residual + end, patch.result + end, 1, rest, rest},
                  tallies[0]);
    }
    for (const double* tally : tallies) {
      std::copy_n(tally, width_, part);
      for (int64_t lane = width_; lane < lanes; lane += width_) {
        for (int64_t c = 0; c < width_; ++c) part[c] += tally[lane + c];
      }
      part += width_;
    }
  }

  void WriteLevels(int64_t strip, const double* total) const {
    uint32_t *low = Message(strip), *high = low + problem_.columns;
    for (int64_t c = 0, columns = Chunk(strip, 0).columns; c < columns; ++c) {
      const double count = total[2 * width_ + c];
      low[c] = Level(total[c], problem_.rows - count);
      high[c] = Level(total[width_ + c], count);
    }
  }

  void Pack(int64_t strip, int64_t chunk) const {
    uint32_t* levels = Message(strip);
    path_.pack(Chunk(strip, chunk), levels,
               levels + MessageRows(chunk * height_) * problem_.columns);
  }

  const OneBitProblem& problem_;
  const VectorPath& path_;
  const std::shared_ptr<Team> team_ = std::make_shared<Team>();
  const int64_t width_, height_;  // of a chunk
  const int64_t across_;          // strips in a matrix
  const int64_t strips_, chunks_;
  std::vector<std::atomic<int64_t>> tallied_;  // a strip's chunks so far, and one for its levels
  const std::unique_ptr<double[]> parts_;
};

}  // namespace

void RunOnCpu(const OneBitProblem& problem, const VectorPath& path, const Pool& pool) {
  if (problem.matrices && problem.columns) OneBitJob(problem, path).Run(pool);
}

}  // namespace fnpar
