// What a sync makes of the rows of one table, in one shape.
#pragma once

#include "sync/mapping/renderer.hpp"
#include "sync/definition/settings.hpp"
#include "sync/mapping/transform.hpp"

namespace trickle::sync {

class Mapping {
  public:
    /// Raises unless the options suit the table. Call it as the sync's owner, under pin_mapping_settings().
    Mapping(const Settings &settings, const relay::Table &table, bool is_for_log);

    const Target &target() const { return target_; }
    Renderer &renderer() { return *renderer_; }
    /// Indexes of the table's columns, in the order of the target's key.
    const pg::Vector<int> &key() const { return key_; }

    /// Of an update's new row.
    bool changes_key(const relay::Cell *row) const;
    bool changes_anything(const relay::Cell *row) const;

    /// A hash of the row's key, or with none, of all that it reads. It is never zero.
    uint64 identity_of(const relay::Cell *row) const;

    /// Whether it reads a column that was not captured, and cannot do without.
    bool reads_omitted(const relay::Cell *row) const;

    // These raise if the row is poison.
    bool leaves_out(const relay::Cell *row);
    /// Returns false if the key has a null that cannot be, so that no such row is at the destination.
    bool add_key(TrickleRecord &record, const relay::Cell *row, TextStore &store);
    /// Fills the record for its operation, which becomes a DELETE if the transform leaves an updated row out. Returns
    /// whether there is anything to write.
    bool map(TrickleRecord &record, const relay::Cell *row, TextStore &store);
    void add_old_row(TrickleRecord &record, const relay::Cell *row, TextStore &store);

  private:
    template <class Work>
    bool as_written(const relay::Cell *row, Work work);
    bool add_row(TrickleRecord &record, const relay::Cell *row, TextStore &store);
    void choose_outputs(const Settings &settings, const relay::Table &table);
    void describe(const Settings &settings, const relay::Table &table);
    relay::Cell shown(relay::Cell cell) const;
    bool lacks_any(const relay::Cell *row, const pg::Vector<int> &columns) const;
    void require_present(const relay::Cell *row, const pg::Vector<int> &columns) const;

    Target target_;
    Size max_size_;
    /// A log's document shows a row as it was written, whatever has become of its types since.
    bool shows_as_written_;
    Transform *transform_ = nullptr;
    Renderer *renderer_ = nullptr;
    pg::Vector<Output> outputs_;
    /// Indexes of the table's columns.
    pg::Vector<int> key_;
    pg::Vector<int> inputs_;
    /// How the values of each of the table's columns are stored.
    struct Form {
        int16 length;
        bool is_by_value;
    };
    pg::Vector<Form> forms_;
    relay::Cell *result_ = nullptr;
};

} // namespace trickle::sync
