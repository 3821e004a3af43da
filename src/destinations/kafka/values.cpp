#include "destinations/kafka/values.hpp"

#include "destinations/base64.hpp"
#include "destinations/text.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <memory>

#include <openssl/bn.h>

namespace trickle::destination::kafka {

namespace {

using Converted = std::optional<std::string>;
/// Microseconds. PostgreSQL's latest timestamps and longest intervals do not fit 64 bits.
using Micros = __int128;

constexpr Micros second = 1'000'000, minute = 60 * second, hour = 60 * minute, day = 24 * hour;
constexpr int micro_digits = 6, milli_digits = 3;

/// Reads a text from left to right.
struct Cursor {
    std::string_view rest;
    bool is_sound = true;

    bool skip(std::string_view word) { return rest.starts_with(word) && (rest.remove_prefix(word.size()), true); }
    bool is_done() const { return is_sound && rest.empty(); }

    int sign() { return skip("-") ? -1 : (skip("+"), 1); }
    std::int64_t number(std::string_view before = "") {
        std::int64_t value = 0;
        is_sound &= skip(before);
        auto [end, error] = std::from_chars(rest.begin(), rest.end(), value);
        is_sound &= error == std::errc();
        rest = {end, rest.end()};
        return value;
    }

    /// Hours, and then minutes, seconds and their fraction if it has them.
    Micros clock() {
        Micros time = number() * hour;
        for (Micros unit : {minute, second})
            time += skip(":") ? number() * unit : 0;
        if (skip("."))
            for (Micros unit = second / 10; !rest.empty() && rest[0] >= '0' && rest[0] <= '9'; unit /= 10) {
                time += (rest[0] - '0') * unit;
                rest.remove_prefix(1);
            }
        return time;
    }
};

std::string text_of(Micros number) {
    return std::to_string(static_cast<std::int64_t>(std::clamp<Micros>(number, INT64_MIN, INT64_MAX)));
}

/// Since 1970, of a date or a timestamp.
std::optional<Micros> instant_of(std::string_view text) {
    // The calendar repeats after so many years and days, and the standard library's ends at 32767.
    constexpr std::int64_t cycle_years = 400, cycle_days = 146'097;
    bool is_bc = text.ends_with(" BC");
    Cursor cursor{is_bc ? text.substr(0, text.rfind(' ')) : text};
    std::int64_t year = cursor.number(), month = cursor.number("-"), day_of_month = cursor.number("-");
    year = is_bc ? 1 - year : year;
    Micros time = cursor.skip("T") ? cursor.clock() : 0;
    std::chrono::year_month_day date(std::chrono::year(year % cycle_years), std::chrono::month(month),
                                     std::chrono::day(day_of_month));
    if (!cursor.is_done() || !date.ok())
        return std::nullopt;
    return (std::chrono::sys_days(date).time_since_epoch().count() + Micros(year / cycle_years) * cycle_days) * day +
           time;
}

Converted timestamp_of(std::string_view text, Micros unit) {
    // The numbers by which the JDBC driver knows them.
    if (text == "infinity" || text == "-infinity")
        return text[0] == '-' ? "-9223372036832400000" : "9223372036825200000";
    std::optional<Micros> instant = instant_of(text);
    return instant ? Converted(text_of(*instant / unit)) : std::nullopt;
}

Converted date_of(std::string_view text) {
    if (text == "infinity" || text == "-infinity")
        return std::to_string(text[0] == '-' ? INT32_MIN : INT32_MAX);
    return timestamp_of(text, day);
}

Converted time_of(std::string_view text, Micros unit) {
    Cursor cursor{text};
    Micros time = cursor.clock();
    return cursor.is_done() ? Converted(text_of(time / unit)) : std::nullopt;
}

Converted zoned_time_of(std::string_view text) {
    Cursor cursor{text};
    Micros time = cursor.clock(), sign = cursor.sign();
    time = ((time - sign * cursor.clock()) % day + day) % day;
    char digits[32];
    std::snprintf(digits, sizeof digits, "\"%02d:%02d:%02d.%06d", static_cast<int>(time / hour),
                  static_cast<int>(time % hour / minute), static_cast<int>(time % minute / second),
                  static_cast<int>(time % second));
    std::string out = digits;
    out.resize(time % second == 0 ? out.find('.') : out.find_last_not_of('0') + 1);
    return cursor.is_done() ? Converted(out + "Z\"") : std::nullopt;
}

Converted zoned_timestamp_of(std::string_view text, std::size_t digits) {
    constexpr long long last_short_year = 9999;
    bool is_bc = text.ends_with("+00:00 BC");
    if (!is_bc && !text.ends_with("+00:00"))
        return std::nullopt;
    Cursor cursor{text.substr(0, text.rfind('+'))};
    long long year = is_bc ? 1 - cursor.number() : cursor.number();
    // ISO 8601 has a year 0, and a sign before any year that is not from 0 to 9999.
    std::string out = year < 0 ? "\"-" : year > last_short_year ? "\"+" : "\"", number = std::to_string(std::abs(year));
    out.reserve(2 * text.size());
    out.append(4 - std::min<std::size_t>(number.size(), 4), '0').append(number).append(cursor.rest);
    if (digits > 0 && out.find('.') == std::string::npos)
        out += '.';
    out.resize(std::max(out.size(), digits > 0 ? out.find('.') + 1 + digits : 0), '0');
    return cursor.is_sound ? Converted(std::move(out) + "Z\"") : std::nullopt;
}

/// As in "1 year 2 mons -3 days +04:05:06.7". A year has 365.25 days.
Converted interval_of(std::string_view text) {
    constexpr Micros year = day * 36525 / 100;
    constexpr std::pair<std::string_view, Micros> units[] = {{" year", year}, {" mon", year / 12}, {" day", day}};
    Cursor cursor{text};
    Micros total = 0;
    do {
        int sign = cursor.sign();
        Micros amount = cursor.clock();
        for (auto [word, unit] : units)
            if (cursor.skip(word)) {
                amount = amount / hour * unit;
                cursor.skip("s");
                break;
            }
        total += sign * amount;
    } while (cursor.skip(" "));
    return cursor.is_done() ? Converted(text_of(total)) : std::nullopt;
}

Converted bytes_of(std::string_view text) {
    Cursor cursor{text};
    if (!cursor.skip("\\\\x") || cursor.rest.size() % 2 != 0)
        return std::nullopt;
    std::string bytes(cursor.rest.size() / 2, '\0');
    for (std::size_t i = 0; i < bytes.size(); i++)
        if (const char *pair = &cursor.rest[2 * i];
            std::from_chars(pair, pair + 2, as_room(bytes)[i], 16).ptr != pair + 2)
            return std::nullopt;
    return '"' + base64_of(bytes) + '"';
}

/// In base64, and in as few bytes of two's complement as hold it, as Java's BigInteger has it.
std::string big_integer_of(const std::string &digits) {
    // Most fit a word, which spares them the library's allocations.
    if (std::int64_t word = 0; std::from_chars(digits.data(), digits.data() + digits.size(), word).ec == std::errc()) {
        std::string bytes(std::bit_width(static_cast<std::uint64_t>(word < 0 ? ~word : word)) / 8 + 1, '\0');
        for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte, word >>= 8)
            *byte = static_cast<char>(word);
        return '"' + base64_of(bytes) + '"';
    }
    BIGNUM *parsed = nullptr;
    BN_dec2bn(&parsed, digits.c_str());
    std::unique_ptr<BIGNUM, void (*)(BIGNUM *)> number(parsed, BN_free);
    bool is_negative = number && BN_is_negative(parsed);
    if (!number || (is_negative && !BN_add_word(parsed, 1)))
        throw std::bad_alloc();
    std::string bytes(BN_num_bits(parsed) / 8 + 1, '\0');
    BN_bn2binpad(parsed, as_room(bytes), static_cast<int>(bytes.size()));
    for (char &byte : bytes)
        byte = is_negative ? ~byte : byte;
    return '"' + base64_of(bytes) + '"';
}

/// Of a number with a sign if it is negative, and no point. It rounds as a cast to fewer digits does.
std::string without_last_digits(std::string digits, std::size_t count) {
    // Then a digit is left, and can take the carry.
    digits.insert(digits.starts_with('-'), count + 1, '0');
    bool carries = count > 0 && digits[digits.size() - count] >= '5';
    digits.resize(digits.size() - count);
    for (auto digit = digits.rbegin(); carries; ++digit) {
        carries = *digit == '9';
        *digit = carries ? '0' : static_cast<char>(*digit + 1);
    }
    return digits;
}

/// The place of the quote that closes the one at `open`: the first that follows an even number of backslashes.
std::size_t end_of_string(std::string_view json, std::size_t open) {
    std::size_t end = open;
    do
        end = std::min(json.find('"', end + 1), json.size());
    while (end < json.size() && (end - json.find_last_not_of('\\', end - 1)) % 2 == 0);
    return end;
}

} // namespace

std::optional<Decimals> decimals_named(std::string_view name) {
    if (name == "precise")
        return Decimals::Precise;
    if (name == "string")
        return Decimals::String;
    return name == "double" ? std::optional(Decimals::Double) : std::nullopt;
}

std::string_view take_json(std::string_view &inside) {
    auto is_between = [](unsigned char byte) { return byte <= ' ' || byte == ',' || byte == ':'; };
    std::size_t start = std::ranges::find_if_not(inside, is_between) - inside.begin(), end = start;
    for (int depth = 0; end < inside.size() && (depth > 0 || !is_between(inside[end])); end++) {
        char byte = inside[end];
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        end = byte == '"' ? end_of_string(inside, end) : end;
    }
    std::string_view taken = inside.substr(start, end - start);
    inside.remove_prefix(start + taken.size());
    return taken;
}

Converter::Converter(std::string_view type, Decimals decimals) : decimals_(decimals) {
    constexpr int max_dimensions = 6;
    constexpr std::pair<std::string_view, Kind> kinds[] = {{"json", Kind::Json},
                                                           {"jsonb", Kind::Json},
                                                           {"bytea", Kind::Bytes},
                                                           {"numeric", Kind::Numeric},
                                                           {"date", Kind::Date},
                                                           {"time without time zone", Kind::Time},
                                                           {"time with time zone", Kind::ZonedTime},
                                                           {"timestamp without time zone", Kind::Timestamp},
                                                           {"timestamp with time zone", Kind::ZonedTimestamp},
                                                           {"interval", Kind::Interval}};
    dimensions_ = type.ends_with("[]") ? max_dimensions : 0;
    std::string name(type.substr(0, type.size() - (dimensions_ > 0 ? 2 : 0)));
    if (std::size_t open = name.find('('), close = name.find(')'); open < close && close != std::string::npos) {
        Cursor cursor{std::string_view(name).substr(open)};
        std::int64_t first = cursor.number("(");
        scale_ = cursor.skip(",") ? cursor.number() : name.starts_with("numeric") ? 0 : first;
        name.erase(open, close - open + 1);
    }
    for (auto [known, kind] : kinds)
        if (name == known || (kind == Kind::Interval && name.starts_with("interval ")))
            kind_ = kind;
}

Converter Converter::for_key() const {
    Converter other = *this;
    other.is_of_key_ = true;
    return other;
}

Converted Converter::convert_numeric(std::string_view text) const {
    if (decimals_ == Decimals::Double)
        return std::nullopt;
    if (text == "NaN" || text == "Infinity" || text == "-Infinity") {
        const char *name = text[0] == 'N'   ? "\"NAN\""
                           : text[0] == '-' ? "\"NEGATIVE_INFINITY\""
                                            : "\"POSITIVE_INFINITY\"";
        return decimals_ == Decimals::String || is_of_key_ ? name : "null";
    }
    std::string_view magnitude = text.substr(text.starts_with('-'));
    if (magnitude.empty() || magnitude[0] == '.' || magnitude.find_first_not_of("0123456789.") != std::string::npos)
        return std::nullopt;
    if (decimals_ == Decimals::String)
        return '"' + std::string(text) + '"';
    std::string digits(text);
    std::erase(digits, '.');
    int scale = digits.size() < text.size() ? static_cast<int>(text.size() - text.find('.') - 1) : 0;
    if (!scale_)
        return R"({"scale":)" + std::to_string(scale) + R"(,"value":)" + big_integer_of(digits) + "}";
    // A backlog may be from before the column was given fewer digits.
    return big_integer_of(scale > *scale_ ? without_last_digits(digits, scale - *scale_)
                                          : digits.append(*scale_ - scale, '0'));
}

Converted Converter::convert(std::string_view json) const {
    constexpr Micros millisecond = 1000;
    std::string_view text = json.starts_with('"') ? inside_of(json) : json;
    int digits = scale_.value_or(micro_digits);
    Micros unit = digits <= milli_digits ? millisecond : 1;
    switch (kind_) {
    case Kind::Plain:
        break;
    case Kind::Json: {
        std::string quoted;
        append_json_string(quoted, json);
        return quoted;
    }
    case Kind::Bytes:
        return bytes_of(text);
    case Kind::Numeric:
        return convert_numeric(text);
    case Kind::Date:
        return date_of(text);
    case Kind::Time:
        return time_of(text, unit);
    case Kind::ZonedTime:
        return zoned_time_of(text);
    case Kind::Timestamp:
        return timestamp_of(text, unit);
    case Kind::ZonedTimestamp:
        return zoned_timestamp_of(text, digits);
    case Kind::Interval:
        return interval_of(text);
    }
    return std::nullopt;
}

void Converter::append(std::string &out, std::string_view json, int dimensions) const {
    if (dimensions > 0 && json.starts_with('[')) {
        const char *separator = "";
        out += '[';
        // In an array of JSON, an inner array is taken for an element.
        for (std::string_view inside = inside_of(json), item; !(item = take_json(inside)).empty(); separator = ",")
            append(out += separator, item, kind_ == Kind::Json ? 0 : dimensions - 1);
        out += ']';
    } else if (Converted converted = json == "null" ? std::nullopt : convert(json)) {
        out += *converted;
    } else {
        out += json;
    }
}

} // namespace trickle::destination::kafka
