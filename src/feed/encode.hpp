// Turning changed rows into the bytes of a batch, for either method of capture, and opening a batch again.
#pragma once

#include "feed/layout.hpp"

namespace trickle::feed {

/// All the columns of a row, as far as the layout needs them. Null where the operation has no such row.
struct RowView {
    const Datum *values = nullptr;
    const bool *nulls = nullptr;
    /// Null if the row has none.
    const core::Gap *gaps = nullptr;
};

using ChangeSink = void (*)(const Layout &layout, std::string_view change);

/// Passes the change to `sink`, unless it is an update that leaves an unordered layout's columns as they were.
void encode_change(const Layout &layout, TupleDesc columns, core::Operation operation, RowView old_row, RowView new_row,
                   ChangeSink sink);

/// The changes of ordered sources are numbered across tables, from the last call of this.
void restart_sequence();
/// Has the next numbers tell that their changes come at this place in the WAL. The writer and the decoder both say so,
/// which lets a reader merge the changes that each has captured of one transaction.
void place_sequence(XLogRecPtr place);

/// Room for a bytea's length word, then the header. Changes are to be appended.
StringInfoData start_batch(const Layout &layout);
/// As it is to be stored. Under a codec, these two allocate in the current context.
const bytea *seal_batch(const StringInfoData &batch);
core::BatchReader open_batch(std::string_view stored);

} // namespace trickle::feed
