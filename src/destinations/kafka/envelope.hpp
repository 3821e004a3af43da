// A table's topic, and the keys and values that Debezium's PostgreSQL connector would put there.
#pragma once

#include "destinations/adapter.hpp"
#include "destinations/kafka/values.hpp"

#include <vector>

namespace trickle::destination::kafka {

/// With an underscore for each character that a topic's name cannot have.
std::string fit_for_topic(std::string_view name);

class Table {
  public:
    Table(const Host &host, const TrickleTarget &target);

    const std::string &topic() const { return topic_; }
    /// Partitions follow its bytes, so it has no spaces, and the key's own order of columns.
    void write_key(std::string &out, TrickleText key) const;
    void write_value(std::string &out, const TrickleRecord &record);

  private:
    struct Column {
        /// Its name in JSON.
        std::string label;
        Converter converter;
    };

    /// It looks first at the one that is likely.
    const Converter &converter_of(std::string_view label, std::size_t likely) const;
    void write_tail(const TrickleRecord &record);
    void append_row(std::string &out, TrickleText row) const;

    std::string topic_;
    std::vector<Column> columns_;
    std::span<const std::int32_t> key_;
    /// The members of "source" that are the same for each record.
    std::string source_;
    /// What follows the rows in the latest value, and the record that it was made for. A transaction's are mostly
    /// alike.
    std::string tail_;
    TrickleRecord latest_ = {.position = -1};
};

} // namespace trickle::destination::kafka
