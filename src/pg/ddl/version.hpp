// Whether the extension is in this database, and in the version that this library belongs to.
//
// Between the arrival of a new library and ALTER EXTENSION UPDATE, only capture works: its tables have the same shape
// in every version. So writers go on, and their changes wait there. Everything else stands still.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

/// In any version. False while the extension is being created, updated or dropped.
bool is_installed();
/// The same, and it stays so until the transaction ends. That spares a deadlock with DROP EXTENSION.
bool hold_any_version();

/// Whether the database has another version than this library's.
bool is_other_version();
/// Says so, at this level, if it has.
void report_other_version(int level);

/// Like the first two, but false for another version.
bool is_usable();
bool hold_extension();

} // namespace trickle::pg
