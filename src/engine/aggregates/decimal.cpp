#include "engine/aggregates/decimal.hpp"

extern "C" {
#include "libpq/pqformat.h"
}

namespace trickle::engine {

namespace {

// Both are those of numeric's binary form.
constexpr int64 digit_base = 10'000;
constexpr int minus_sign = 0x4000;

} // namespace

/// A sign, and digits that have none, with no zeros at either end.
struct Decimal::Plain {
    std::span<int64> digits;
    int lowest;
    bool is_negative;

    int size() const { return static_cast<int>(digits.size()); }
    int highest() const { return digits.empty() ? 0 : lowest + size() - 1; }

    void send(StringInfo message, int32 scale, int bytes_per_field) const {
        for (int field : {size(), highest(), is_negative ? minus_sign : 0, scale})
            pq_sendint(message, field, bytes_per_field);
        for (int i = size() - 1; i >= 0; i--)
            pq_sendint16(message, digits[i]);
    }
};

Decimal Decimal::of(Datum number) {
    enum { digit_count, highest, sign, scale, first_digit };
    std::string_view bytes = pg::payload(DirectFunctionCall1(numeric_send, number));
    auto field = [&](std::size_t at) {
        return static_cast<uint8>(bytes[2 * at]) << 8 | static_cast<uint8>(bytes[2 * at + 1]);
    };
    Decimal result(CurrentMemoryContext);
    result.lowest_ = static_cast<int16>(field(highest)) - field(digit_count) + 1;
    for (int i = field(digit_count) - 1; i >= 0; i--)
        result.digits_.push_back(field(sign) == minus_sign ? -field(first_digit + i) : field(first_digit + i));
    return result;
}

/// The digits may be far larger than the base.
void Decimal::add_digits(std::span<const int64> digits, int lowest, int64 weight) {
    if (digits.empty())
        return;
    auto extend_to = [&](int size) {
        while (digits_.size() < size)
            pg::in_context(context_, [&] { digits_.push_back(0); });
    };
    if (int missing = is_empty() ? 0 : lowest_ - lowest; missing >= 0) {
        extend_to(digits_.size() + missing);
        std::rotate(digits_.begin(), digits_.end() - missing, digits_.end());
        lowest_ = lowest;
    }
    int128 carry = 0;
    for (int at = lowest - lowest_, i = 0; std::cmp_less(i, digits.size()) || carry != 0; at++, i++) {
        extend_to(at + 1);
        int128 sum = carry + digits_[at] + (std::cmp_less(i, digits.size()) ? int128{digits[i]} * weight : 0);
        carry = sum / digit_base;
        digits_[at] = static_cast<int64>(sum - carry * digit_base);
    }
}

void Decimal::add(const Decimal &other, int64 weight) {
    add_digits(other.digits_.span(), other.lowest_, weight);
}

void Decimal::add_square(const Decimal &other, int64 weight) {
    std::span<const int64> root = other.digits_.span();
    std::span square(pg::make_array<int64>(2 * root.size()), 2 * root.size());
    for (std::size_t i = 0; i < root.size(); i++) {
        CHECK_FOR_INTERRUPTS();
        for (std::size_t j = 0; root[i] != 0 && j < root.size(); j++)
            square[i + j] += root[i] * root[j];
    }
    add_digits(square, 2 * other.lowest_, weight);
}

Decimal::Plain Decimal::plain() const {
    Plain number{digits_.copy().span(), lowest_, false};
    auto trim = [&] {
        while (!number.digits.empty() && number.digits.back() == 0)
            number.digits = number.digits.first(number.size() - 1);
        for (; !number.digits.empty() && number.digits.front() == 0; number.lowest++)
            number.digits = number.digits.subspan(1);
    };
    trim();
    // The highest digit outweighs all the others together.
    number.is_negative = !number.digits.empty() && number.digits.back() < 0;
    for (bool borrows = false; int64 & digit : number.digits) {
        digit = (number.is_negative ? -digit : digit) - borrows;
        borrows = digit < 0;
        digit += borrows ? digit_base : 0;
    }
    trim();
    return number;
}

void Decimal::absorb(StateReader &state) {
    int64 signed_count = state.number();
    pg::Vector<int64> digits;
    while (digits.size() < std::abs(signed_count))
        digits.push_back(state.number());
    if (signed_count != 0)
        add_digits(digits.span(), static_cast<int>(state.number()), signed_count < 0 ? -1 : 1);
}

void Decimal::write(StateWriter &state) const {
    Plain number = plain();
    state.number(number.is_negative ? -number.size() : number.size());
    for (int64 digit : number.digits)
        state.number(digit);
    if (number.size() > 0)
        state.number(number.lowest);
}

void Decimal::send(StringInfo message, int32 scale) const {
    plain().send(message, scale, sizeof(int32));
}

pg::NullableValue Decimal::to_numeric(int32 scale) const {
    Plain number = plain();
    if (number.highest() > PG_INT16_MAX)
        return std::nullopt;
    StringInfo message = makeStringInfo();
    number.send(message, scale, sizeof(int16));
    return DirectFunctionCall3(numeric_recv, PointerGetDatum(message), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

} // namespace trickle::engine
