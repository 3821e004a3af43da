// Count, sum, avg and variance of all but floats, and bitwise aggregates. Each gives, to the digit, what the server's
// aggregate would.
#include "engine/aggregates/accumulator.hpp"
#include "engine/aggregates/decimal.hpp"

extern "C" {
#include "libpq/pqformat.h"
#include "utils/float.h"
#include "utils/numeric.h"
}

namespace trickle::engine {

namespace {

using plan::Accumulation;
using plan::Statistic;

/// The server converts only 64 bits, so wider numbers are taken as digits of this base.
constexpr int64 wide_base = 1'000'000'000'000'000'000;

Datum numeric_of(int128 value) {
    if (value == static_cast<int64>(value))
        return NumericGetDatum(int64_to_numeric(static_cast<int64>(value)));
    Datum high = DirectFunctionCall2(numeric_mul, numeric_of(value / wide_base), numeric_of(wide_base));
    return DirectFunctionCall2(numeric_add, high, numeric_of(value % wide_base));
}

int128 integer_of(Datum number) {
    Datum base = numeric_of(wide_base);
    if (DatumGetBool(DirectFunctionCall2(numeric_lt, DirectFunctionCall1(numeric_abs, number), base)))
        return DatumGetInt64(DirectFunctionCall1(numeric_int8, number));
    return integer_of(DirectFunctionCall2(numeric_div_trunc, number, base)) * wide_base +
           integer_of(DirectFunctionCall2(numeric_mod, number, base));
}

template <class Integer>
Integer narrow(int128 value, int code, Oid type) {
    if (value != static_cast<Integer>(value))
        ereport(ERROR, errcode(code), errmsg("%s out of range", format_type_be(type)));
    return static_cast<Integer>(value);
}

class Count final : public Accumulator {
  public:
    using Accumulator::Accumulator;
    void add(Datum, int64 weight) override { count_ += weight; }
    void absorb(StateReader &state) override { count_ += state.number(); }
    void write(StateWriter &state) const override { state.number(count_); }
    bool resume(Datum result, Oid, int64) override {
        count_ = DatumGetInt64(result);
        return true;
    }
    pg::NullableValue result(Oid, Statistic) const override { return Int64GetDatum(count_); }

  private:
    int64 count_ = 0;
};

/// Also for money, which is a count of cents.
class IntegerSum final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum value, int64 weight) override {
        int16 length = type().length;
        count_ += weight;
        sum_ += int128{weight} * (length == 2   ? DatumGetInt16(value)
                                  : length == 4 ? DatumGetInt32(value)
                                                : DatumGetInt64(value));
    }
    void absorb(StateReader &state) override {
        count_ += state.number();
        sum_ += state.wide_number();
    }
    void write(StateWriter &state) const override {
        state.number(count_);
        state.number(sum_);
    }
    bool resume(Datum result, Oid result_type, int64 rows) override {
        count_ = rows;
        sum_ = result_type == NUMERICOID ? integer_of(result) : DatumGetInt64(result);
        return true;
    }
    pg::NullableValue result(Oid result_type, Statistic statistic) const override {
        if (count_ == 0)
            return std::nullopt;
        if (result_type != NUMERICOID)
            return Int64GetDatum(narrow<int64>(sum_, ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, result_type));
        return statistic == Statistic::Average ? DirectFunctionCall2(numeric_div, numeric_of(sum_), numeric_of(count_))
                                               : numeric_of(sum_);
    }

  private:
    int64 count_ = 0;
    int128 sum_ = 0;
};

/// For bit_and, bit_or and bit_xor: how many values have each bit set.
class Bits final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum value, int64 weight) override {
        count_ += weight;
        for (uint64 rest = value & (~uint64{0} >> (64 - width())); rest != 0; rest &= rest - 1)
            ones_[std::countr_zero(rest)] += weight;
    }
    void absorb(StateReader &state) override {
        count_ += state.number();
        for (int bit = 0; bit < width(); bit++)
            ones_[bit] += state.number();
    }
    void write(StateWriter &state) const override {
        state.number(count_);
        for (int bit = 0; bit < width(); bit++)
            state.number(ones_[bit]);
    }
    pg::NullableValue result(Oid, Statistic statistic) const override {
        uint64 bits = 0;
        for (int bit = 0; bit < width(); bit++)
            if (statistic == Statistic::And  ? ones_[bit] == count_
                : statistic == Statistic::Or ? ones_[bit] > 0
                                             : ones_[bit] % 2 != 0)
                bits |= uint64{1} << bit;
        int64 value = static_cast<int64>(bits << (64 - width())) >> (64 - width());
        return count_ == 0 ? std::nullopt : pg::NullableValue(Int64GetDatum(value));
    }

  private:
    int width() const { return type().length * BITS_PER_BYTE; }

    int64 count_ = 0;
    std::array<int64, 64> ones_ = {};
};

/// A sum has the scale of its widest value, and NaN and the infinities cannot be subtracted. So values are
/// counted by their scale, and the three special ones as if they were scales.
class ScaleCounts {
  public:
    static constexpr int32 not_a_number = -3, infinity = -2, minus_infinity = -1;

    explicit ScaleCounts(MemoryContext context) : context_(context) {}

    /// Returns whether the value is finite.
    bool add(Numeric number, int64 weight) {
        Datum value = NumericGetDatum(number);
        int32 scale = numeric_is_nan(number)    ? not_a_number
                      : !numeric_is_inf(number) ? DatumGetInt32(DirectFunctionCall1(numeric_scale, value))
                      : DatumGetBool(DirectFunctionCall2(numeric_gt, value, numeric_of(0))) ? infinity
                                                                                            : minus_infinity;
        tally(scale, weight);
        return scale >= 0;
    }
    void absorb(StateReader &state) {
        for (int64 count = state.number(); count > 0; count--) {
            auto scale = static_cast<int32>(state.number());
            tally(scale, state.number());
        }
    }
    void write(StateWriter &state) const {
        state.number(tallies_.size());
        for (const Tally &tally : tallies_) {
            state.number(tally.scale);
            state.number(tally.count);
        }
    }

    bool empty() const { return tallies_.empty(); }
    /// Negative if no value is finite.
    int32 widest() const { return empty() ? -1 : tallies_.back().scale; }
    /// Of the values with a scale in this range.
    int64 count(int32 least, int32 most) const {
        int64 count = 0;
        for (const Tally &tally : tallies_)
            count += tally.scale >= least && tally.scale <= most ? tally.count : 0;
        return count;
    }
    int64 count(int32 scale) const { return count(scale, scale); }
    int64 finite_count() const { return count(0, PG_INT32_MAX); }

  private:
    struct Tally {
        int32 scale;
        int64 count;
    };

    void tally(int32 scale, int64 weight) {
        int at = 0;
        while (at < tallies_.size() && tallies_[at].scale < scale)
            at++;
        if (at == tallies_.size() || tallies_[at].scale != scale)
            pg::in_context(context_, [&] { tallies_.insert(at, {scale, 0}); });
        if ((tallies_[at].count += weight) == 0)
            tallies_.erase(at);
    }

    MemoryContext context_;
    /// In order of scale.
    pg::Vector<Tally> tallies_;
};

class NumericSum final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum packed, int64 weight) override {
        Numeric number = DatumGetNumeric(packed);
        if (!scales_.add(number, weight))
            return;
        Datum value = NumericGetDatum(number);
        bool overflows = false;
        Datum term = weight == 1 ? value
                     : weight == -1
                         ? DirectFunctionCall1(numeric_uminus, value)
                         : NumericGetDatum(numeric_mul_opt_error(number, int64_to_numeric(weight), &overflows));
        if (overflows)
            excess_.add(Decimal::of(value), weight);
        else
            add_to_sum(term);
    }
    void absorb(StateReader &state) override {
        scales_.absorb(state);
        if (std::string_view sum = state.bytes(); !sum.empty())
            add_to_sum(pg::varlena_datum(sum));
        if (state.version() >= 1)
            excess_.absorb(state);
    }
    void write(StateWriter &state) const override {
        scales_.write(state);
        state.bytes(sum_ ? pg::payload(sum_) : std::string_view());
        excess_.write(state);
    }
    bool resume(Datum result, Oid, int64 rows) override {
        Numeric sum = DatumGetNumeric(result);
        if (numeric_is_nan(sum))
            return false;
        scales_.add(sum, rows);
        keep_sum(NumericGetDatum(sum));
        return true;
    }
    bool settle() override {
        int32 scale = scales_.widest();
        if (scale < 0) {
            sum_ = 0;
            excess_ = Decimal(context());
        } else if (!excess_.is_empty()) {
            if (sum_)
                excess_.add(Decimal::of(std::exchange(sum_, 0)), 1);
            if (pg::NullableValue whole = excess_.to_numeric(scale)) {
                keep_sum(*whole);
                excess_ = Decimal(context());
            }
        } else if (sum_ == 0 || DatumGetInt32(DirectFunctionCall1(numeric_scale, sum_)) != scale) {
            keep_sum(DirectFunctionCall2(numeric_round, sum_ ? sum_ : numeric_of(0), Int32GetDatum(scale)));
        }
        return true;
    }
    pg::NullableValue result(Oid result_type, Statistic statistic) const override {
        if (scales_.empty())
            return std::nullopt;
        // Totals of integers, which were taken below a join.
        if (result_type == INT8OID)
            return DirectFunctionCall1(numeric_int8, sum_);
        bool above = scales_.count(ScaleCounts::infinity) != 0, below = scales_.count(ScaleCounts::minus_infinity) != 0;
        bool clash = scales_.count(ScaleCounts::not_a_number) != 0 || (above && below);
        if (const char *name = clash ? "NaN" : above ? "Infinity" : below ? "-Infinity" : nullptr)
            return DirectFunctionCall3(numeric_in, CStringGetDatum(name), ObjectIdGetDatum(InvalidOid),
                                       Int32GetDatum(-1));
        if (!excess_.is_empty())
            ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE), errmsg("a sum is too large for type numeric"),
                    errhint("A numeric has at most 131072 digits before the point."));
        return statistic == Statistic::Average
                   ? DirectFunctionCall2(numeric_div, sum_, numeric_of(scales_.finite_count()))
                   : sum_;
    }

  private:
    void add_to_sum(Datum value) {
        bool overflows = false;
        Datum sum =
            sum_ ? NumericGetDatum(numeric_add_opt_error(DatumGetNumeric(sum_), DatumGetNumeric(value), &overflows))
                 : value;
        if (overflows)
            excess_.add(Decimal::of(value), 1);
        else
            keep_sum(sum);
    }
    void keep_sum(Datum sum) {
        Size size = VARSIZE(DatumGetPointer(sum));
        if (sum_ == 0 || size > room_) {
            room_ = size * 2;
            sum_ =
                PointerGetDatum(sum_ ? repalloc(DatumGetPointer(sum_), room_) : MemoryContextAlloc(context(), room_));
        }
        memcpy(DatumGetPointer(sum_), DatumGetPointer(sum), size);
    }

    ScaleCounts scales_{context()};
    /// Of the finite values; a null pointer before the first.
    Datum sum_ = 0;
    Size room_ = 0;
    /// The terms that would have made the sum overflow. Later ones may bring it back.
    Decimal excess_{context()};
};

/// Variance and standard deviation. The exact sums are handed to the server's own final function, in the form in
/// which a parallel worker would send them, so the result is rounded as the server's is.
class Moments final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum packed, int64 weight) override {
        Numeric number = DatumGetNumeric(packed);
        if (!scales_.add(number, weight))
            return;
        Decimal value = Decimal::of(NumericGetDatum(number));
        sum_.add(value, weight);
        squares_.add_square(value, weight);
    }
    void absorb(StateReader &state) override {
        scales_.absorb(state);
        sum_.absorb(state);
        squares_.absorb(state);
    }
    void write(StateWriter &state) const override {
        scales_.write(state);
        sum_.write(state);
        squares_.write(state);
    }
    pg::NullableValue result(Oid, Statistic statistic) const override {
        PGFunction finish = statistic == Statistic::PopulationVariance    ? numeric_var_pop
                            : statistic == Statistic::SampleVariance      ? numeric_var_samp
                            : statistic == Statistic::PopulationDeviation ? numeric_stddev_pop
                                                                          : numeric_stddev_samp;
        LOCAL_FCINFO(call, 2);
        // Both functions insist on being called by an aggregate, and use nothing of it.
        InitFunctionCallInfoData(*call, nullptr, 2, InvalidOid, pg::node(makeNode(AggState)), nullptr);
        call->args[0] = {partial_aggregate(), false};
        call->args[1] = {0, false};
        call->args[0].value = numeric_deserialize(call);
        Datum value = finish(call);
        return call->isnull ? std::nullopt : pg::NullableValue(value);
    }

  private:
    Datum partial_aggregate() const {
        int32 scale = std::max(scales_.widest(), 0);
        StringInfoData message;
        pq_begintypsend(&message);
        pq_sendint64(&message, scales_.finite_count());
        sum_.send(&message, scale);
        squares_.send(&message, 2 * scale);
        pq_sendint32(&message, scale);
        for (int32 counted : {scale, ScaleCounts::not_a_number, ScaleCounts::infinity, ScaleCounts::minus_infinity})
            pq_sendint64(&message, scales_.count(counted));
        return PointerGetDatum(pq_endtypsend(&message));
    }

    ScaleCounts scales_{context()};
    /// Of the finite values.
    Decimal sum_{context()}, squares_{context()};
};

class IntervalSum final : public Accumulator {
  public:
    using Accumulator::Accumulator;

    void add(Datum packed, int64 weight) override {
        const Interval *value = DatumGetIntervalP(packed);
        parts_[count] += weight;
        if (pg::is_infinite(value)) {
            parts_[value->month > 0 ? infinities : minus_infinities] += weight;
            return;
        }
        parts_[months] += int128{weight} * value->month;
        parts_[days] += int128{weight} * value->day;
        parts_[microseconds] += int128{weight} * value->time;
    }
    void absorb(StateReader &state) override {
        for (int128 &part : parts_)
            part += state.wide_number();
    }
    void write(StateWriter &state) const override {
        for (int128 part : parts_)
            state.number(part);
    }
    pg::NullableValue result(Oid, Statistic statistic) const override {
        if (parts_[count] == 0)
            return std::nullopt;
        if (parts_[infinities] > 0 || parts_[minus_infinities] > 0)
            return DirectFunctionCall2(interval_pl, parse(parts_[infinities] > 0 ? "infinity" : "0"),
                                       parse(parts_[minus_infinities] > 0 ? "-infinity" : "0"));
        auto *sum = pg::make<Interval>();
        sum->month = narrow<int32>(parts_[months], ERRCODE_DATETIME_VALUE_OUT_OF_RANGE, INTERVALOID);
        sum->day = narrow<int32>(parts_[days], ERRCODE_DATETIME_VALUE_OUT_OF_RANGE, INTERVALOID);
        sum->time = narrow<int64>(parts_[microseconds], ERRCODE_DATETIME_VALUE_OUT_OF_RANGE, INTERVALOID);
        Datum divisor = Float8GetDatum(static_cast<double>(parts_[count]));
        return statistic == Statistic::Average ? DirectFunctionCall2(interval_div, IntervalPGetDatum(sum), divisor)
                                               : IntervalPGetDatum(sum);
    }

  private:
    enum Part { count, infinities, minus_infinities, months, days, microseconds, part_count };

    static Datum parse(const char *string) {
        return DirectFunctionCall3(interval_in, CStringGetDatum(string), ObjectIdGetDatum(InvalidOid),
                                   Int32GetDatum(-1));
    }

    int128 parts_[part_count] = {};
};

bool can_take(Accumulation kind, Oid type, const FmgrInfo &compare) {
    switch (kind) {
    case Accumulation::Count:
    case Accumulation::Sample:
        return true;
    case Accumulation::IntegerSum:
        return type == INT2OID || type == INT4OID || type == INT8OID || type == MONEYOID;
    case Accumulation::NumericSum:
    case Accumulation::Moments:
        return type == NUMERICOID;
    case Accumulation::Bits:
        return type == INT2OID || type == INT4OID || type == INT8OID;
    case Accumulation::FloatSum:
    case Accumulation::FloatMoments:
        return type == FLOAT4OID || type == FLOAT8OID;
    case Accumulation::Regression:
        return type == POINTOID;
    case Accumulation::IntervalSum:
        return type == INTERVALOID;
    case Accumulation::Min:
    case Accumulation::Max:
        return OidIsValid(compare.fn_oid);
    }
    return false;
}

} // namespace

AccumulatorType AccumulatorType::of(Accumulation kind, Oid type, Oid collation) {
    TypeCacheEntry *base = lookup_type_cache(getBaseType(type), TYPECACHE_CMP_PROC_FINFO);
    if (base->typlen < -1 || !can_take(kind, base->type_id, base->cmp_proc_finfo))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH), errmsg("cannot accumulate type %s", format_type_be(type)));
    return {kind, base->type_id, collation, base->typlen, base->typbyval, &base->cmp_proc_finfo};
}

Accumulator *Accumulator::create(const AccumulatorType &type, MemoryContext context) {
    switch (type.kind) {
    case Accumulation::Count:
        return make<Count>(type, context);
    case Accumulation::IntegerSum:
        return make<IntegerSum>(type, context);
    case Accumulation::NumericSum:
        return make<NumericSum>(type, context);
    case Accumulation::Moments:
        return make<Moments>(type, context);
    case Accumulation::FloatSum:
    case Accumulation::FloatMoments:
    case Accumulation::Regression:
        return create_floats(type, context);
    case Accumulation::Bits:
        return make<Bits>(type, context);
    case Accumulation::IntervalSum:
        return make<IntervalSum>(type, context);
    default:
        return create_extreme(type, context);
    }
}

/// Variance or standard deviation from exact sums, rounded where the server's aggregates round. It is only for
/// values of few digits; Moments takes any.
TRICKLE_ROW_FUNCTION(trickle_spread) {
    enum { value_count, total, total_of_squares, is_of_sample, is_deviation };
    int64 count = PG_GETARG_INT64(value_count), freedom = count - PG_GETARG_BOOL(is_of_sample);
    if (freedom <= 0)
        PG_RETURN_NULL();
    Datum sum = PG_GETARG_DATUM(total);
    Datum excess = DirectFunctionCall2(
        numeric_sub, DirectFunctionCall2(numeric_mul, numeric_of(count), PG_GETARG_DATUM(total_of_squares)),
        DirectFunctionCall2(numeric_mul, sum, sum));
    if (numeric_is_nan(DatumGetNumeric(excess)))
        return excess;
    if (DatumGetBool(DirectFunctionCall2(numeric_le, excess, numeric_of(0))))
        return numeric_of(0);
    Datum variance = DirectFunctionCall2(numeric_div, excess,
                                         DirectFunctionCall2(numeric_mul, numeric_of(count), numeric_of(freedom)));
    if (!PG_GETARG_BOOL(is_deviation))
        return variance;
    // sqrt() picks a scale of its own. With this many digits to spare, rounding twice comes to the same.
    constexpr int32 spare_digits = 60;
    int32 scale = DatumGetInt32(DirectFunctionCall1(numeric_scale, variance));
    Datum root = DirectFunctionCall1(numeric_sqrt,
                                     DirectFunctionCall2(numeric_round, variance, Int32GetDatum(scale + spare_digits)));
    return DirectFunctionCall2(numeric_round, root, Int32GetDatum(scale));
}

} // namespace trickle::engine
