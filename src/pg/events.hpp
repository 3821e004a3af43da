// What an event trigger can learn of its command.
#pragma once

#include "pg/nodes.hpp"

extern "C" {
#include "commands/event_trigger.h"
}

namespace trickle::pg {

/// Raises unless the function was called as an event trigger.
const EventTriggerData &event_of(FunctionCallInfo fcinfo);

/// Null while the extension is not all there.
Node *statement_of(FunctionCallInfo fcinfo);

/// The first column of the query's rows, but for nulls. It runs as the extension's owner.
Vector<Oid> relations_from(const char *query);

bool has_command(const Node *statement, std::initializer_list<AlterTableType> types);
/// Whether it may give a table a partition or a child, or take one away. It lets most DDL pass without a query.
bool changes_families(Node *statement);
/// Those that NO INHERIT names.
Vector<Oid> disinherited_parents(Node *statement);

} // namespace trickle::pg
