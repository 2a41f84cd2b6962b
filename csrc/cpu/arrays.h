// The caller's arrays, which may hold 16-bit numbers, seen as the type T that the kernels compute in.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

template <class T>
class Array {
 public:
  Array(const void* data, Dtype dtype) : data_(static_cast<char*>(const_cast<void*>(data))), dtype_(dtype) {}
  Array(T* data) : Array(data, sizeof(T) == 4 ? Dtype::float32 : Dtype::float64) {}

  explicit operator bool() const { return data_; }
  bool is_narrow() const { return dtype_ == Dtype::bfloat16 || dtype_ == Dtype::float16; }
  T* wide() const { return reinterpret_cast<T*>(data_); }
  Array operator+(Index offset) const {
    return {data_ ? data_ + offset * (is_narrow() ? 2 : sizeof(T)) : nullptr, dtype_};
  }

  void read(T* __restrict to, Index count) const {
    const auto* from = reinterpret_cast<const std::uint16_t*>(data_);
    if (dtype_ == Dtype::bfloat16)
      for (Index i = 0; i < count; ++i) to[i] = from_bfloat16(from[i]);
    else if (dtype_ == Dtype::float16)
      for (Index i = 0; i < count; ++i) to[i] = from_float16(from[i]);
    else
      copy(to, wide(), count);
  }

  void write(const T* __restrict from, Index count) const {
    auto* to = reinterpret_cast<std::uint16_t*>(data_);
    if (dtype_ == Dtype::bfloat16)
      for (Index i = 0; i < count; ++i) to[i] = to_bfloat16(from[i]);
    else if (dtype_ == Dtype::float16)
      for (Index i = 0; i < count; ++i) to[i] = to_float16(from[i]);
    else
      copy(wide(), from, count);
  }

  // A tile holds `features` rows of `samples` numbers, so that vectors run along the batch however small
  // n and d are. In the array, samples lie `sample_step` apart.
  void read_tile(T* tile, Index samples, Index features, Index sample_step) const {
    if (!is_narrow()) return transpose(tile, samples, wide(), sample_step, samples, features);
    Scratch<T> widened(samples * features);
    for_runs(samples, features, sample_step, [&](Index sample, Index count) {
      (*this + sample * sample_step).read(widened + sample * features, count);
    });
    transpose<T>(tile, samples, widened, features, samples, features);
  }

  void write_tile(const T* tile, Index samples, Index features, Index sample_step) const {
    if (!is_narrow()) return transpose(wide(), sample_step, tile, samples, features, samples);
    Scratch<T> widened(samples * features);
    transpose<T>(widened, features, tile, samples, features, samples);
    for_runs(samples, features, sample_step, [&](Index sample, Index count) {
      (*this + sample * sample_step).write(widened + sample * features, count);
    });
  }

 private:
  template <class Body>
  static void for_runs(Index samples, Index features, Index sample_step, Body body) {
    if (features == sample_step) return body(0, samples * features);
    for (Index sample = 0; sample < samples; ++sample) body(sample, features);
  }

  char* data_;
  Dtype dtype_;
};

// An input as T: the array itself, or a widened copy.
template <class T>
class Input {
 public:
  Input(Array<T> array, Index count)
      : copy_(array.is_narrow() ? count : 0), data_(array.is_narrow() ? copy_.get() : array.wide()) {
    if (array.is_narrow()) array.read(copy_, count);
  }
  operator const T*() const { return data_; }

 private:
  Scratch<T> copy_;
  const T* data_;
};

// An output as T: the array itself, or a copy that is narrowed into it when the scope ends.
template <class T>
class Output {
 public:
  Output(Array<T> array, Index count) : array_(array), count_(count), copy_(array.is_narrow() ? count : 0) {}
  ~Output() {
    if (array_.is_narrow()) array_.write(copy_, count_);
  }
  operator T*() const { return array_.is_narrow() ? copy_.get() : array_.wide(); }

 private:
  Array<T> array_;
  Index count_;
  Scratch<T> copy_;
};

// Calls body(first_sample, samples, is_first) for each tile of the batch. An empty batch is one empty tile,
// so that sums over it are still written.
template <class Body>
void for_tiles(Range batch, Index width, Body body, Index few = 3) {
  Index first = batch.begin;
  do {
    // A few samples go one at a time, which turns the vectors to run along the features.
    const Index left = batch.end - first, samples = lesser(left <= few ? 1 : width, left);
    body(first, samples, first == batch.begin);
    first += samples;
  } while (first < batch.end);
}

// The widest tile, up to `most`, at which a few tiles of `features` rows share the L2 cache.
template <class T>
Index tile_width(Index features, Index most, Index batch) {
  constexpr Index kTileBytes = 256 << 10;
  Index width = most;
  while (width > 16 && width * features * Index{sizeof(T)} > kTileBytes) width /= 2;
  return lesser(width, batch);
}

}  // namespace cvae::CVAE_ISA
