#pragma once

#include "engine/aggregates/state_bytes.hpp"
#include "pg/values/values.hpp"

namespace trickle::engine {

/// An exact sum with no bound on its digits.
template <int64 base>
class Digits {
  public:
    /// Its digits live in `context`.
    explicit Digits(MemoryContext context) : context_(context) {}

    void add(const Digits &other, int64 weight) { add_digits(other.digits_.span(), other.lowest_, weight); }
    /// The least comes first, and counts the base to the power of `lowest`. They may be far larger than the base.
    void add_digits(std::span<const int64> digits, int lowest, int64 weight);
    /// Whether nothing has been added.
    bool is_empty() const { return digits_.empty(); }

    void absorb(StateReader &state) {
        int64 signed_count = state.number();
        pg::Vector<int64> digits;
        while (digits.size() < std::abs(signed_count))
            digits.push_back(state.number());
        if (signed_count != 0)
            add_digits(digits.span(), static_cast<int>(state.number()), signed_count < 0 ? -1 : 1);
    }

    void write(StateWriter &state) const {
        Plain number = plain();
        state.number(number.is_negative ? -number.size() : number.size());
        for (int64 digit : number.digits)
            state.number(digit);
        if (number.size() > 0)
            state.number(number.lowest);
    }

  protected:
    /// A sign, and digits that have none, with no zeros at either end.
    struct Plain {
        std::span<int64> digits;
        int lowest;
        bool is_negative;

        int size() const { return static_cast<int>(digits.size()); }
        int highest() const { return digits.empty() ? 0 : lowest + size() - 1; }
    };
    Plain plain() const;

    /// The least first. Each has a sign of its own, so that adding never has to borrow.
    pg::Vector<int64> digits_;
    /// The power of the base that the first digit counts.
    int lowest_ = 0;

  private:
    MemoryContext context_;
};

template <int64 base>
void Digits<base>::add_digits(std::span<const int64> digits, int lowest, int64 weight) {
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
        carry = sum / base;
        digits_[at] = static_cast<int64>(sum - carry * base);
    }
}

template <int64 base>
typename Digits<base>::Plain Digits<base>::plain() const {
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
        digit += borrows ? base : 0;
    }
    trim();
    return number;
}

} // namespace trickle::engine
