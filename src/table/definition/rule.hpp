// A stream table carries its own definition, in a disabled rule whose two actions are the carrier of its options and
// its query. So the server tracks what the query depends on and follows renames, and any dump of the table, even one
// without data or by an ordinary role, has all that is needed to bring it back. A rule is restored after the table's
// rows.
#pragma once

#include "table/definition/definition.hpp"
#include "pg/values/json.hpp"

namespace trickle::table {

inline constexpr const char *rule_name = "trickle_query";

/// Creates or replaces the rule, under no lock that keeps out readers. The caller holds the refresh lock.
void store_rule(Oid table, const Query *query);

Query *stored_query(Oid table);

/// The query in a materialized view's own rule.
Query *view_query(Oid view);
void drop_view_rule(Oid view);

/// The options in a rule that someone else has created; its consumers are registered. Raises if it is not one that
/// store_rule() could have made.
Definition definition_in_rule(Oid table);

/// Makes the table go when the rule does, and when the extension does; or undoes that.
void tie_to_rule(Oid table, bool is_tied);

/// The stream tables whose queries name the relation, or use that column of it. In order of OID.
pg::Vector<Oid> tables_using(Oid relation, AttrNumber column = 0);

/// A pg::Describer.
std::optional<pg::Json> describe_table(Oid table, Snapshot snapshot, bool with_secrets);

} // namespace trickle::table
