// A contract says all that decides a stream table's rows and their identity, so that a program can tell that what it
// refreshes is what it was written for. It names objects by OID, and so is not changed by renaming them.
#pragma once

#include "pg/values/json.hpp"
#include "table/refresh/compiled.hpp"

namespace trickle::table {

inline constexpr int contract_version = 1;
inline constexpr int row_identity_version = 1;
/// Output batches use nothing that a later version of the feed's format has added.
inline constexpr int output_batch_version = 1;

struct Contract {
    pg::Json document;
    Datum digest;
    int64 generation;
};

/// The contract as it is now. If that is not the one on record, it goes on record with the next generation, unless
/// the transaction is read-only.
Contract contract_of(const Compiled &compiled);

/// Brings the record up to date, if the table is EXTERNAL or anyone has ever asked for its contract.
void note_contract(Oid table);
/// Zero if there is no record.
int64 recorded_generation(Oid table);
void forget_contract(Oid table);

/// The columns, counted from 0, that identify an output row.
pg::Vector<int> identity_columns(const plan::Circuit &circuit);

inline bool is_same_digest(Datum a, Datum b) {
    return pg::payload(a) == pg::payload(b);
}

/// Raises TK011 unless they are the same.
void require_digest(Datum expected, Datum actual, const char *of_what);

} // namespace trickle::table
