// Turning changed rows into the bytes of a batch, for either method of capture, and opening a batch again.
#pragma once

#include "feed/capture/layout.hpp"

namespace trickle::feed {

/// All the columns of a row, as far as the layout needs them. Null where the operation has no such row.
struct RowView {
    const Datum *values = nullptr;
    const bool *nulls = nullptr;
    /// Null if the row has none.
    const core::Gap *gaps = nullptr;
};

/// A change that is ready to be written. It points into the rows, and fetches a large value only into its batch.
class EncodedChange {
  public:
    EncodedChange(const Layout &layout, TupleDesc columns, core::Operation operation, RowView old_row, RowView new_row);
    EncodedChange(const EncodedChange &) = delete;

    /// An update that leaves an unordered layout's columns as they were.
    bool is_void() const { return size_ == 0; }
    /// At most.
    Size size() const { return size_; }
    void append_to(StringInfo batch) const;

  private:
    /// Room for one value for each column of the layout. That for the usual number is left uninitialised, since this
    /// is built for each row that anyone writes.
    template <class T>
    class PerColumn {
      public:
        explicit PerColumn(Size count)
            : items_(count <= usual_count ? reinterpret_cast<T *>(room_) : pg::make_array<T>(count), count) {}
        T &operator[](Size index) const { return items_[index]; }
        std::span<T> span() const { return items_; }

      private:
        static constexpr Size usual_count = 32;
        alignas(T) char room_[usual_count * sizeof(T)];
        std::span<T> items_;
    };

    struct Side {
        RowView row;
        PerColumn<core::Value> values;
        /// What a value's bytes are in or, if they are to come, are fetched from.
        PerColumn<Datum> sources;
        std::span<core::Gap> gaps = {};
    };

    bool find_unchanged();
    void take_values(Side &side);
    Size mark_gaps(Side &side) const;
    char *write(char *out, const Side &side) const;

    const Layout &layout_;
    TupleDesc columns_;
    core::Operation operation_;
    Side old_, new_;
    PerColumn<bool> is_unchanged_;
    bool has_unchanged_ = false;
    bool has_gaps_ = false;
    Size size_ = 0;
};

/// The changes of ordered sources are numbered across tables, from the last call of this.
void restart_sequence();
/// Has the next numbers tell that their changes come at this place in the WAL. The writer and the decoder both say so,
/// which lets a reader merge the changes that each has captured of one transaction.
void place_sequence(XLogRecPtr place);

/// Room for a bytea's length word, then the header. Changes are to be appended. `lead` bytes before it are left free.
StringInfoData start_batch(const Layout &layout, int lead = 0);
/// As it is to be stored. Under a codec, these two allocate in the current context.
const bytea *seal_batch(const StringInfoData &batch);
core::BatchReader open_batch(std::string_view stored);
/// False if a codec has made a copy.
inline bool is_in_place(const bytea *sealed, const StringInfoData &batch) {
    return reinterpret_cast<const char *>(sealed) == batch.data + batch.cursor;
}

} // namespace trickle::feed
