// Turns PostgreSQL's JSON of a value into what Debezium's PostgreSQL connector writes through Kafka's JsonConverter.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace trickle::destination::kafka {

/// Debezium's decimal.handling.mode.
enum class Decimals { Precise, String, Double };
std::optional<Decimals> decimals_named(std::string_view name);

/// Removes the next name or value from the inside of a JSON object or array, and returns it. Empty at the end. The
/// text is trickle's own, so this only finds ends. A parser would refuse the longest numbers, and be slower.
std::string_view take_json(std::string_view &inside);
inline std::string_view inside_of(std::string_view json) {
    return json.size() < 2 ? "" : json.substr(1, json.size() - 2);
}

class Converter {
  public:
    /// By default, it changes nothing.
    Converter() = default;
    /// The type is as in a table's definition.
    Converter(std::string_view type, Decimals decimals);

    /// It names NaN and the infinities. As nulls they would be one key, and compaction would keep one of their rows.
    Converter for_key() const;

    /// A value that is not of the type, as in a backlog from before a migration, stays as it is.
    void append(std::string &out, std::string_view json) const { append(out, json, dimensions_); }

  private:
    enum class Kind { Plain, Json, Bytes, Numeric, Date, Time, ZonedTime, Timestamp, ZonedTimestamp, Interval };

    void append(std::string &out, std::string_view json, int dimensions) const;
    std::optional<std::string> convert(std::string_view json) const;
    std::optional<std::string> convert_numeric(std::string_view text) const;

    Kind kind_ = Kind::Plain;
    Decimals decimals_ = Decimals::Precise;
    /// The digits after the point, if the type says.
    std::optional<int> scale_;
    /// The most that it can have.
    int dimensions_ = 0;
    bool is_of_key_ = false;
};

} // namespace trickle::destination::kafka
