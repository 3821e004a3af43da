// Which IMMEDIATE tables the writers of a relation have to maintain.
//
// A table is enlisted by its first refresh, with the writers of all that it reads locked out. So each transaction
// either ends before that refresh takes its snapshot, or knows of the table.
#pragma once

#include "table/refresh/compiled.hpp"

namespace trickle::table {

/// Before a refresh takes its snapshot. It does nothing unless the table is IMMEDIATE, active, and new to a relation.
void enlist(const Compiled &compiled);
/// Its writers leave the table alone from now on.
void discharge(Oid table);

/// What a writer may name to change the rows that the circuit reads, in order of OID.
pg::Vector<Oid> written_through(const plan::Circuit &circuit);

/// The enlisted tables that read a relation for which `is_wanted` holds, in order of OID. Each counts as its own
/// reader.
pg::Vector<Oid> immediate_readers(bool (*is_wanted)(Oid relation));
pg::Vector<Oid> immediate_readers(Oid relation);
/// Those whose queries use a function or an enum of the users', which DDL can change with no lock on a relation.
pg::Vector<Oid> immediate_users_of_definitions();

/// Whether a running statement has changed rows that are not captured yet, and that the relation's readers may need.
bool is_amid_write(Oid relation);

/// Waits for whoever else is writing to a relation that enlisted tables connect with this one, and keeps them out until
/// the transaction ends. False if no such table reads it.
bool take_turn(Oid relation);

} // namespace trickle::table
