// The one dispatcher of DDL, with which layers register; and what a handler can learn of its command.
#pragma once

#include "pg/trees/nodes.hpp"

extern "C" {
#include "commands/event_trigger.h"
}

namespace trickle::pg {

/// The server's ddl_command_start, ddl_command_end, sql_drop and table_rewrite.
enum class Event { Start, End, Drop, Rewrite };

/// Whether a handler also runs while the database has another version than the library.
enum class Versions { Own, Any };

/// Has `handle` called for the commands with these tags, or with none for all, in the order of registration. No handler
/// runs while the extension is being created, updated or dropped. Call it when the library is loaded.
void on_ddl(Event event, std::initializer_list<CommandTag> tags, void (*handle)(Node *statement),
            Versions versions = Versions::Own);

/// The body of the event triggers' function.
void dispatch_ddl(FunctionCallInfo fcinfo);

/// The first column of the query's rows, but for nulls. It runs as the extension's owner.
Vector<Oid> relations_from(const char *query);
Vector<const char *> texts_from(const char *query);

/// Invalid if the command is going to fail for want of the relation, or of owning it.
Oid owned_relation(const RangeVar *name);

bool has_command(const Node *statement, std::initializer_list<AlterTableType> types);
/// Whether it may give a table a partition or a child, or take one away. It lets most DDL pass without a query.
bool changes_families(Node *statement);
/// Those that NO INHERIT names.
Vector<Oid> disinherited_parents(Node *statement);

} // namespace trickle::pg
