// Turning a target's rows into the texts of records.
#pragma once

#include "relay/delivery/change.hpp"
#include "pg/values/json_values.hpp"
#include "sync/mapping/target.hpp"
#include "trickle_destination.h"

namespace trickle::sync {

inline std::string_view view(TrickleText text) {
    return {text.data, text.size};
}

/// Where the texts of records are kept.
class TextStore {
  public:
    /// A copy, in UTF-8.
    TrickleText keep(std::string_view text);
    TrickleText *allocate(int count);
    /// About how much memory it has taken.
    Size size() const { return size_; }

  private:
    MemoryContext context_ = CurrentMemoryContext;
    Size size_ = 0;
};

/// Makes an id of the texts of a key's values, which are in UTF-8. Two keys have the same one only if they are alike.
class IdWriter {
  public:
    void begin() { resetStringInfo(id_); }
    void add(TrickleText value);
    /// It lasts until the next begin().
    std::string_view finish();

    static bool is_hash(std::string_view id);
    /// The reverse. Empty for a hash, or for what is no id of that many values.
    static std::optional<pg::Vector<const char *>> split(std::string_view id, int count);

  private:
    StringInfo id_ = makeStringInfo();
};

class Renderer {
  public:
    /// Call it, and its methods, under pin_mapping_settings().
    Renderer(const Target &target, std::span<const Oid> types, uint32 format);

    /// These take a cell for each of the target's columns. The first reads only the key's, and is all that a DELETE
    /// needs. The second returns the row's size. A cell's look takes the place of its value, and a document lacks an
    /// omitted one.
    void add_key(TrickleRecord &record, const relay::Cell *row, TextStore &store);
    Size add_row(TrickleRecord &record, const relay::Cell *row, TextStore &store);

    /// A cell for each of the target's columns, of which the key's are set. Null if the id does not tell the key.
    const relay::Cell *parse_id(std::string_view id) const;
    /// As a JSON object. If the id does not tell the key, it is the one member, "_id".
    const char *key_of_id(std::string_view id);

  private:
    /// A column's name as JSON, with its colon.
    struct Field {
        std::string_view label;
        Oid type;
        pg::JsonType *json;
    };

    std::string_view text_of(int column, const relay::Cell &cell);
    std::string_view object_of(std::span<const int> columns, const relay::Cell *row);

    Target target_;
    uint32 format_;
    pg::Vector<Field> fields_;
    pg::Vector<int> all_;
    /// In jsonb's order, which makes a snapshot's change ids those of trickle.read_stream().
    pg::Vector<int> sorted_key_;
    StringInfo scratch_ = makeStringInfo();
    IdWriter id_;
};

} // namespace trickle::sync
