// The caller's arrays, seen as the type T that the kernels compute in. They may hold 16-bit numbers, and the graphs
// of a Bundle lie apart in them.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

// Some samples of the batch, with `groups` runs of `width` numbers each, laid out for the products. Each group is
// a matrix width × samples. Its rows lie `step` apart, so that vectors run along the batch however small the width is;
// or, `by_sample`, its columns are contiguous as in the caller's array.
template <class T>
struct Tile {
  Index samples, groups, width, step;
  bool by_sample;

  // The numbers in each group, and the distance between groups.
  Index columns() const { return width * (by_sample ? samples : step); }
  Index pitch() const { return by_sample && groups > 1 ? row_step_for<T>(columns()) : columns(); }
  Index size() const { return groups * pitch(); }

  View<T> by_group(T* data) const { return rows_of(data, pitch()); }
  View<T> group(T* data, Index i = 0) const {
    return by_sample ? View<T>{data + i * pitch(), 1, width} : rows_of(data + i * pitch(), step);
  }
};

template <class T>
class Array {
 public:
  // For a Bundle, `graph_step` numbers lie between one graph and the next.
  Array(const void* data, Dtype dtype, Index graph_step = 0)
      : data_(static_cast<char*>(const_cast<void*>(data))), dtype_(dtype), graph_step_(graph_step) {}
  Array(T* data) : Array(data, kIsDouble<T> ? Dtype::float64 : Dtype::float32, kInPlace) {}

  explicit operator bool() const { return data_; }
  // Whether the numbers can be used as T where they lie.
  bool is_direct() const { return kIsDouble<T> || (kIsBundle<T> ? graph_step_ == kInPlace : !is_narrow()); }
  T* direct() const { return reinterpret_cast<T*>(data_); }
  Array operator+(Index offset) const {
    const Index bytes = is_direct() ? sizeof(T) : is_narrow() ? 2 : 4;
    return {data_ ? data_ + offset * bytes : nullptr, dtype_, graph_step_};
  }

  CVAE_OUTLINE void read(T* to, Index count) const {
    if (is_direct()) return copy(to, direct(), count);
    if constexpr (kIsBundle<T>)
      Array<float>(data_, dtype_).read(reinterpret_cast<float*>(to), lanes_tile(count), graph_step_);
    else if constexpr (!kIsDouble<T>)
      widen(to, reinterpret_cast<const std::uint16_t*>(data_), count, dtype_);
  }

  CVAE_OUTLINE void write(const T* from, Index count) const {
    if (is_direct()) return copy(direct(), from, count);
    if constexpr (kIsBundle<T>)
      Array<float>(data_, dtype_).write(reinterpret_cast<const float*>(from), lanes_tile(count), graph_step_);
    else if constexpr (!kIsDouble<T>)
      narrow(reinterpret_cast<std::uint16_t*>(data_), from, count, dtype_);
  }

  // The `count` numbers where they lie, or else read into `room`.
  const T* in(T* room, Index count) const {
    if (is_direct()) return direct();
    read(room, count);
    return room;
  }

  // In the array, samples lie `sample_step` apart. The rows of the tile are filled up with zeros to their step.
  CVAE_OUTLINE void read(T* to, const Tile<T>& tile, Index sample_step) const {
    const Index features = tile.groups * tile.width, strip = strip_of(tile);
    if (!tile.by_sample && tile.samples < tile.step)
      for (Index row = 0; row < features; ++row)
        for (Index at = tile.samples & -kLanes<T>; at < tile.step; at += kLanes<T>)
          store(to + row * tile.step + at, Vec<T>{});
    Scratch<T> widened(is_direct() ? 0 : strip * features);
    for (Index first = 0; first < tile.samples; first += strip) {
      const Index samples = lesser(strip, tile.samples - first), step = is_direct() ? sample_step : features;
      const Array source = *this + first * sample_step;
      const T* from = is_direct() ? source.direct() : widened.get();
      if (!is_direct())
        for_runs(samples, features, sample_step, [&](Index sample, Index count) {
          (source + sample * sample_step).read(widened + sample * features, count);
        });
      if (tile.by_sample)
        copy_runs<T>({to + first * tile.width, tile.width, tile.pitch()}, {from, step, tile.width}, samples,
                     tile.groups, tile.width, {0, ahead(0)});
      else
        transpose(to + first, tile.step, from, step, samples, features, {0, ahead(step)});
    }
  }

  CVAE_OUTLINE void write(const T* from, const Tile<T>& tile, Index sample_step) const {
    const Index features = tile.groups * tile.width, strip = strip_of(tile);
    Scratch<T> widened(is_direct() ? 0 : strip * features);
    for (Index first = 0; first < tile.samples; first += strip) {
      const Index samples = lesser(strip, tile.samples - first), step = is_direct() ? sample_step : features;
      const Array target = *this + first * sample_step;
      T* to = is_direct() ? target.direct() : widened.get();
      if (tile.by_sample)
        copy_runs<T>({to, step, tile.width}, {from + first * tile.width, tile.width, tile.pitch()}, samples,
                     tile.groups, tile.width, {ahead(0), 0});
      else
        transpose(to, step, from + first, tile.step, features, samples, {ahead(step), 0});
      if (!is_direct())
        for_runs(samples, features, sample_step, [&](Index sample, Index count) {
          (target + sample * sample_step).write(widened + sample * features, count);
        });
    }
  }

 private:
  static constexpr Index kInPlace = -1;

  bool is_narrow() const { return dtype_ == Dtype::bfloat16 || dtype_ == Dtype::float16; }
  // A transposition takes kLanes samples at a time, and looks ahead at least to the next ones.
  Index ahead(Index sample_step) const {
    const Index bytes = sample_step * kVectorBytes;
    return !is_direct() ? 0 : greater<Index>(bytes, 4096);
  }
  static Tile<float> lanes_tile(Index count) { return {kLanes<float>, 1, count, kLanes<float>, false}; }

  // So many samples move at a time: few enough to stay in the L1 cache, and whole cache lines of a transposed row.
  static Index strip_of(const Tile<T>& tile) {
    constexpr Index kStripBytes = 16 << 10;
    const Index sample_bytes = greater<Index>(1, tile.groups * tile.width) * sizeof(T), grain = tile.by_sample ? 4 : 16;
    if (tile.samples * sample_bytes <= kStripBytes) return tile.samples;
    return lesser(tile.samples, greater(grain, kStripBytes / sample_bytes & -grain));
  }

  template <class Body>
  static void for_runs(Index samples, Index features, Index sample_step, Body body) {
    if (features == sample_step) return body(0, samples * features);
    for (Index sample = 0; sample < samples; ++sample) body(sample, features);
  }

  char* data_;
  Dtype dtype_;
  Index graph_step_;
};

// An input as T: the array itself, or a copy of its `count` numbers.
template <class T>
class Input {
 public:
  Input(Array<T> array, Index count) : copy_(array.is_direct() ? 0 : count), array_(array) {
    if (count && !array.is_direct()) array.read(copy_, count), array_ = copy_.get();
  }
  operator const T*() const { return array_.direct(); }
  Array<T> array() const { return array_; }

 private:
  Scratch<T> copy_;
  Array<T> array_;
};

// An output as T: the array itself, or a copy of `count` numbers that is written to it when the scope ends.
template <class T>
class Output {
 public:
  Output(Array<T> array, Index count) : array_(array), count_(array.is_direct() ? 0 : count), copy_(count_) {}
  ~Output() {
    if (count_) array_.write(copy_, count_);
  }
  operator T*() const { return array().direct(); }
  Array<T> array() const { return count_ ? copy_.get() : array_; }

 private:
  Array<T> array_;
  Index count_;
  Scratch<T> copy_;
};

// Calls body(first_sample, samples, is_first) for each tile of the batch. An empty batch is one empty tile,
// so that sums over it are still written. The last `few` samples go one at a time.
template <class Body>
void for_tiles(Range batch, Index width, Body body, Index few = 0) {
  Index first = batch.begin;
  do {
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
