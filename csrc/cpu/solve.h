// z = (I - A^T)^-1 eps for one graph, from the inverse or its factors, which serve both directions.
#pragma once

#include "arrays.h"
#include "invert.h"
#include "packed.h"
#include "spread.h"

namespace cvae::CVAE_ISA {

// Moving a number in and out of a tile costs about as much as this many multiply-adds.
constexpr Index kTrafficCost = 16;

inline double solve_work(const Problem& p) { return double(p.batch) * p.n * p.d * (p.n + kTrafficCost); }

// Where a graph may keep factors in place of its inverse, `saved` has room for their pivots at its end.
constexpr Index kMostWithoutPivots = 32;  // as in problem.py
inline Index saved_pivots(const Problem& p) { return p.solve && p.n > kMostWithoutPivots ? p.n : 0; }

// Products with the inverse are a little quicker than with its factors, which only a long batch repays.
template <class T>
bool keeps_factors(const Problem& p) {
  return !kIsBundle<T> && saved_pivots(p) && p.batch * p.d <= 4 * p.n;
}

// Keeps what the two directions need.
template <class T>
void prepare_solve(const Problem& p, const T* A, T* saved, int threads) {
  if constexpr (!kIsBundle<T>)
    if (keeps_factors<T>(p)) return Factors<T>{p.n, saved, saved + p.saved_per_graph()}.compute(A, threads);
  invert(saved, A, p.n, threads);
  if (saved_pivots(p)) fill(saved + p.saved_per_graph(), p.n, T{});
}

// (I - A^T)^-1 or its transpose, from what was kept. A batch that lies `by_columns` wants the matrix so too.
template <class T>
class Solver {
 public:
  Solver(const Problem& p, T* saved, bool transposed, bool by_columns)
      : p_(p),
        saved_(saved),
        transposed_(transposed),
        turned_(rows_of(saved, p.n).t(), p.n, p.n,
                !keeps_factors<T>(p) && (transposed ? !by_columns && p.n >= 128 : by_columns)) {}

  View<const T> matrix() const { return transposed_ ? turned_.view : turned_.view.t(); }

  // The result, in `out` or in the place of `in`.
  View<T> apply(View<T> out, View<T> in, Index columns, int threads) const {
    if constexpr (!kIsBundle<T>) {
      if (keeps_factors<T>(p_)) {
        const Factors<T> factors{p_.n, saved_, saved_ + p_.saved_per_graph()};
        transposed_ ? factors.solve(in, columns) : factors.solve_transposed(in, columns);
        return in;
      }
    }
    multiply<T>({p_.n, columns, p_.n, out, matrix(), in, {}, p_.is_bfloat16()}, threads);
    return out;
  }

 private:
  const Problem& p_;
  T* const saved_;
  const bool transposed_;
  const RowMajor<T> turned_;
};

// Some samples as one matrix with a row for each concept. With d = 1 the caller's array is that already.
template <class T>
class SolveTile {
 public:
  static bool is_in_place(const Problem& p) { return p.d == 1 && !kIsBundle<T> && !keeps_factors<T>(p); }

  // Small graphs keep their tiles in the L1 cache. Large ones need enough columns to repay each pass over the inverse.
  static Index width(const Problem& p) {
    const Index columns = greater<Index>(1024 / sizeof(T), (12 << 10) / (p.n * sizeof(T)));
    return p.d >= 4 ? ceil_div(columns, 2 * p.d) * 2 : padded<T>(ceil_div(columns, p.d));
  }

  SolveTile(const Problem& p, Index samples)
      : in_place_(is_in_place(p)),
        features_(p.n * p.d),
        tile_{samples, in_place_ ? 1 : p.n, in_place_ ? p.n : p.d, samples, in_place_ || copies_runs(p, samples)} {}

  Index size() const { return tile_.size(); }

  View<T> read(Array<T> array, T* room) const {
    if (in_place_) return view(const_cast<T*>(array.in(room, size())));
    array.read(room, tile_, features_);
    return view(room);
  }

  // The sum of two arrays, in `room`.
  View<T> read_sum(Array<T> first, Array<T> second, T* room, T* other_room) const {
    const View<T> a = read(first, room), b = read(second, other_room);
    add<T>(room, a.data, b.data, size());
    return view(room);
  }

  // Where to compute what `write` will take.
  View<T> target(Array<T> array, T* room) const { return view(in_place_ && array.is_direct() ? array.direct() : room); }

  void write(Array<T> array, View<T> computed) const {
    if (!in_place_) return array.write(computed.data, tile_, features_);
    if (!array.is_direct()) array.write(computed.data, size());
  }

 private:
  // Copying each concept's numbers is quicker than transposing, unless they are few. Factors need aligned rows.
  static bool copies_runs(const Problem& p, Index samples) {
    const bool long_runs = kHasMasks ? p.d >= 4 : p.d % 4 == 0 || p.d > 12;
    return long_runs || kIsBundle<T> || samples < 8 || (keeps_factors<T>(p) && p.d * samples % kLanes<T>);
  }

  View<T> view(T* data) const { return in_place_ ? tile_.group(data) : tile_.by_group(data); }

  const bool in_place_;
  const Index features_;
  const Tile<T> tile_;
};

// Calls body(offset, samples) for runs of the batch that are short enough to stay in the cache.
template <class Matrix, class Body>
void for_runs(const Problem& p, Range batch, Body body) {
  const Index most = greater<Index>(32, Matrix::kRunNumbers / (p.n * p.d) & -16);
  for (Index first = batch.begin; first < batch.end; first += most)
    body(first * p.n * p.d, lesser(most, batch.end - first));
}

enum class SolveForm { packed, spread, tiles };

template <class T>
SolveForm solve_form(const Problem& p) {
  if (!std::is_same_v<T, float> || keeps_factors<T>(p)) return SolveForm::tiles;
  return PackedMatrix::suits(p) ? SolveForm::packed : SpreadMatrix::suits(p) ? SolveForm::spread : SolveForm::tiles;
}

template <class Matrix>
void forward_in_place(const Problem& p, const Matrix& matrix, Array<float> eps, Array<float> z, Range batch) {
  for_runs<Matrix>(p, batch, [&](Index offset, Index samples) {
    const Input<float> in(eps + offset, samples * p.n * p.d);
    const Output<float> out(z + offset, samples * p.n * p.d);
    matrix.apply(out, in, samples);
  });
}

template <class Matrix>
void backward_in_place(const Problem& p, Matrix&& matrix, Array<float> z, Array<float> grad_z, Array<float> grad_eps,
                       float* sums, Range batch) {
  for_runs<Matrix>(p, batch, [&](Index offset, Index samples) {
    const Index count = samples * p.n * p.d;
    const Input<float> given(grad_z + offset, count), mixed(grad_eps + offset, p.mix * count),
        solved(z + offset, count);
    const Scratch<float> total(p.mix * count);
    if (p.mix) add<float>(total, given, mixed, count);
    const Output<float> out(grad_eps + offset, count);
    matrix.apply_and_sum(out, p.mix ? total.get() : static_cast<const float*>(given), solved, samples);
  });
  matrix.add_sums(sums);
}

// Threads share out the batch, or else each product's rows.
inline int solve_parts(const Problem& p, int passes, int threads) {
  return threads == 1 ? 1 : threads_for(passes * solve_work(p), lesser(p.batch * p.d / 64, p.batch), threads);
}

template <class T>
void solve_forward(const Problem& p, T* saved, Array<T> eps, Array<T> z, int threads) {
  const Index n = p.n, features = n * p.d;
  const int parts = solve_parts(p, 1, threads), inner = parts == 1 ? threads : 1;
  const SolveForm form = solve_form<T>(p);
  const Solver<T> solver(p, saved, false, form == SolveForm::tiles && SolveTile<T>::is_in_place(p));
  parallel(parts, [&](int part) {
    const Range batch = piece(p.batch, part, parts, p.d < 4 ? 16 : 1);
    if constexpr (std::is_same_v<T, float>) {
      if (form == SolveForm::packed) return forward_in_place(p, PackedMatrix(p, solver.matrix()), eps, z, batch);
      if (form == SolveForm::spread) return forward_in_place(p, SpreadMatrix(p, solver.matrix()), eps, z, batch);
    }
    for_tiles(batch, SolveTile<T>::width(p), [&](Index first, Index samples, bool) {
      const SolveTile<T> tile(p, samples);
      const Scratch<T> in_room(tile.size()), out_room(tile.size());
      const View<T> in = tile.read(eps + first * features, in_room), out = tile.target(z + first * features, out_room);
      tile.write(z + first * features, solver.apply(out, in, p.d * samples, inner));
    });
  });
}

// grad_eps = inverse^T g and grad_A += z grad_eps^T. g is grad_z, plus what mixing has left in grad_eps.
template <class T>
void solve_backward(const Problem& p, T* saved, Array<T> z, Array<T> grad_z, Array<T> grad_eps, T* grad_A,
                    int threads) {
  const Index n = p.n, features = n * p.d;
  const int parts = solve_parts(p, 2, threads), inner = parts == 1 ? threads : 1;
  const Solver<T> solver(p, saved, true, SolveTile<T>::is_in_place(p));
  const Scratch<T> partial_sums((parts - 1) * n * n);
  parallel(parts, [&](int part) {
    T* const sums = part ? partial_sums + (part - 1) * n * n : grad_A;
    const bool fresh = part || !p.mix;
    const Range batch = piece(p.batch, part, parts, p.d < 4 ? 16 : 1);
    if constexpr (std::is_same_v<T, float>) {
      const SolveForm form = solve_form<T>(p);
      if (form != SolveForm::tiles && fresh) __builtin_memset(sums, 0, n * n * sizeof(T));
      if (form == SolveForm::packed)
        return backward_in_place(p, PackedMatrix(p, solver.matrix()), z, grad_z, grad_eps, sums, batch);
      if (form == SolveForm::spread)
        return backward_in_place(p, SpreadMatrix(p, solver.matrix(), true), z, grad_z, grad_eps, sums, batch);
    }
    for_tiles(batch, SolveTile<T>::width(p), [&](Index first, Index samples, bool is_first) {
      const Index columns = p.d * samples, offset = first * features;
      const SolveTile<T> tile(p, samples);
      const Scratch<T> in_room(tile.size()), out_room(tile.size());
      const View<T> in = p.mix ? tile.read_sum(grad_z + offset, grad_eps + offset, in_room, out_room)
                               : tile.read(grad_z + offset, in_room);
      const View<T> out = solver.apply(tile.target(grad_eps + offset, out_room), in, columns, inner),
                    sum = rows_of(sums, n);
      tile.write(grad_eps + offset, out);
      multiply<T>({n, n, columns, sum, tile.read(z + offset, out.data == in_room ? out_room : in_room), out.t(),
                   is_first && fresh ? View<T>{} : sum, p.is_bfloat16()},
                  inner);
    });
  });
  for (int part = 1; part < parts; ++part) add<T>(grad_A, partial_sums + (part - 1) * n * n, n * n);
}

}  // namespace cvae::CVAE_ISA
