#include "engine/aggregates/decimal.hpp"

extern "C" {
#include "libpq/pqformat.h"
}

namespace trickle::engine {

namespace {

// That of numeric's binary form.
constexpr int minus_sign = 0x4000;

} // namespace

void Decimal::send(const Plain &number, StringInfo message, int32 scale, int bytes_per_field) {
    for (int field : {number.size(), number.highest(), number.is_negative ? minus_sign : 0, scale})
        pq_sendint(message, field, bytes_per_field);
    for (int i = number.size() - 1; i >= 0; i--)
        pq_sendint16(message, number.digits[i]);
}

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

void Decimal::send(StringInfo message, int32 scale) const {
    send(plain(), message, scale, sizeof(int32));
}

pg::NullableValue Decimal::to_numeric(int32 scale) const {
    Plain number = plain();
    if (number.highest() > PG_INT16_MAX)
        return std::nullopt;
    StringInfo message = makeStringInfo();
    send(number, message, scale, sizeof(int16));
    return DirectFunctionCall3(numeric_recv, PointerGetDatum(message), ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

} // namespace trickle::engine
