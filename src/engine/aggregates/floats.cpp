// Sums and statistics of floats. Every finite float is an integer times a power of two, so their sums are kept exactly,
// and a value that leaves takes with it just what it brought. Only the result is rounded.
#include "engine/aggregates/accumulator.hpp"
#include "engine/aggregates/digits.hpp"

extern "C" {
#include "utils/float.h"
#include "utils/geo_decls.h"
}

namespace trickle::engine {

namespace {

constexpr int digit_bits = 32;

/// A finite float, or the product of two.
struct Exact {
    uint128 magnitude;
    int exponent;
    bool is_negative;

    static Exact of(double value) {
        constexpr int fraction_bits = 52, exponent_mask = 0x7ff, lowest_exponent = -1074;
        auto bits = std::bit_cast<uint64>(value);
        int biased = static_cast<int>(bits >> fraction_bits) & exponent_mask;
        uint64 one = uint64{1} << fraction_bits;
        return {(bits & (one - 1)) | (biased > 0 ? one : 0), lowest_exponent + std::max(biased - 1, 0),
                std::signbit(value)};
    }
    Exact operator*(const Exact &other) const {
        return {magnitude * other.magnitude, exponent + other.exponent, is_negative != other.is_negative};
    }
};

class Binary : public Digits<int64{1} << digit_bits> {
  public:
    using Digits::Digits;

    void add_term(Exact term, int64 weight) {
        std::array<int64, 4> digits = {};
        int count = 0, shift = term.exponent & (digit_bits - 1);
        for (; term.magnitude != 0; term.magnitude >>= digit_bits)
            digits[count++] = static_cast<int64>(static_cast<uint32>(term.magnitude)) << shift;
        add_digits(std::span(digits).first(count), (term.exponent - shift) / digit_bits,
                   term.is_negative ? -weight : weight);
    }

    void subtract_product(const Binary &a, const Binary &b) {
        for (int i = 0; i < b.digits_.size(); i++)
            add_digits(a.digits_.span(), a.lowest_ + b.lowest_ + i, -b.digits_[i]);
    }

    /// The nearest such number.
    template <class Float>
    Float rounded() const {
        constexpr int kept = 4;
        Plain number = plain();
        int dropped = std::max(number.size() - kept, 0);
        uint128 top = 0;
        for (int i = number.size() - 1; i >= dropped; i--)
            top = top << digit_bits | number.digits[i];
        // What is dropped is not zero, and that is all that rounding needs to know of it.
        Float value = std::ldexp(static_cast<Float>(top | (dropped > 0)), (number.lowest + dropped) * digit_bits);
        return number.is_negative ? -value : value;
    }
};

double checked(double value) {
    if (std::isinf(value))
        float_overflow_error();
    return value;
}

/// The values of one variable.
struct Series {
    enum { not_a_number, infinity, minus_infinity, minus_zero, special_count };

    explicit Series(MemoryContext context) : sum(context), squares(context) {}

    bool is_finite() const {
        return specials[not_a_number] == 0 && specials[infinity] == 0 && specials[minus_infinity] == 0;
    }

    void add(double value, int64 weight, bool with_squares) {
        if (!std::isfinite(value)) {
            specials[std::isnan(value) ? not_a_number : value > 0 ? infinity : minus_infinity] += weight;
            return;
        }
        Exact term = Exact::of(value);
        specials[minus_zero] += value == 0 && term.is_negative ? weight : 0;
        sum.add_term(term, weight);
        if (with_squares)
            squares.add_term(term * term, weight);
    }

    template <class Float>
    Float total() const {
        if (is_finite())
            return static_cast<Float>(checked(sum.rounded<Float>()));
        bool above = specials[infinity] != 0, below = specials[minus_infinity] != 0;
        return specials[not_a_number] != 0 || (above && below) ? NAN : above ? INFINITY : -INFINITY;
    }

    std::array<int64, special_count> specials = {};
    /// Of the finite values.
    Binary sum, squares;
};

class Floats final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum value, int64 weight) override {
        count_ += weight;
        if (!takes_pairs()) {
            x_.add(type().type == FLOAT4OID ? DatumGetFloat4(value) : DatumGetFloat8(value), weight,
                   type().kind == plan::Accumulation::FloatMoments);
            return;
        }
        auto [y, x] = *DatumGetPointP(value);
        x_.add(x, weight, true);
        y_.add(y, weight, true);
        if (std::isfinite(x) && std::isfinite(y))
            products_.add_term(Exact::of(x) * Exact::of(y), weight);
    }

    void absorb(StateReader &state) override {
        each_part(
            *this, [&](int64 &number) { number += state.number(); }, [&](Binary &sum) { sum.absorb(state); });
    }

    void write(StateWriter &state) const override {
        each_part(
            *this, [&](int64 number) { state.number(number); }, [&](const Binary &sum) { sum.write(state); });
    }

    pg::NullableValue result(Oid result_type, plan::Statistic statistic) const override {
        auto count = static_cast<double>(count_);
        if (count_ == 0)
            return std::nullopt;
        if (statistic == plan::Statistic::Average)
            return Float8GetDatum(x_.total<double>() / count);
        // A sum starts from its first value, and not from plus zero.
        bool is_minus_zero = x_.specials[Series::minus_zero] == count_;
        if (result_type == FLOAT4OID)
            return Float4GetDatum(is_minus_zero ? -0.0F : x_.total<float>());
        if (result_type == FLOAT8OID)
            return Float8GetDatum(is_minus_zero ? -0.0 : x_.total<double>());

        pg::Vector<Datum> state = {Float8GetDatum(count), Float8GetDatum(x_.total<double>()),
                                   deviation(x_.squares, x_, x_)};
        if (takes_pairs())
            state.append(std::array{Float8GetDatum(y_.total<double>()), deviation(y_.squares, y_, y_),
                                    deviation(products_, x_, y_)});
        return PointerGetDatum(
            construct_array(state.begin(), state.size(), FLOAT8OID, sizeof(double), true, TYPALIGN_DOUBLE));
    }

  private:
    bool takes_pairs() const { return type().kind == plan::Accumulation::Regression; }

    template <class Self, class VisitNumber, class VisitSum>
    static void each_part(Self &self, VisitNumber visit_number, VisitSum visit_sum) {
        visit_number(self.count_);
        for (auto *series : {&self.x_, &self.y_})
            if (series == &self.x_ || self.takes_pairs()) {
                std::ranges::for_each(series->specials, visit_number);
                visit_sum(series->sum);
                visit_sum(series->squares);
            }
        visit_sum(self.products_);
    }

    /// The sum of the products of two variables' distances from their means.
    Datum deviation(const Binary &products, const Series &a, const Series &b) const {
        if (!a.is_finite() || !b.is_finite())
            return Float8GetDatum(NAN);
        Binary scaled(CurrentMemoryContext);
        scaled.add(products, count_);
        scaled.subtract_product(a.sum, b.sum);
        return Float8GetDatum(
            checked(static_cast<double>(scaled.rounded<long double>() / static_cast<long double>(count_))));
    }

    int64 count_ = 0;
    Series x_{context()}, y_{context()};
    Binary products_{context()};
};

} // namespace

Accumulator *Accumulator::create_floats(const AccumulatorType &type, MemoryContext context) {
    return make<Floats>(type, context);
}

} // namespace trickle::engine
