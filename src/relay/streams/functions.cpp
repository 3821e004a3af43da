// The SQL functions that manage streams: arguments in, results out.
#include "audit/audit.hpp"
#include "pg/ddl/ddl.hpp"
#include "relay/arguments.hpp"
#include "relay/control.hpp"
#include "relay/streams/lifecycle.hpp"
#include "table/refresh/refresh.hpp"
#include "relay/groups/backlog.hpp"
#include "pg/session/locks.hpp"
#include "relay/groups/lifecycle.hpp"

namespace trickle::relay {

TRICKLE_SQL_FUNCTION(trickle_create_stream) {
    table::require_writable("create_stream()");
    Arguments arguments(fcinfo);
    const char *name = arguments.new_name(0);
    pg::Vector<Oid> tables = arguments.has(1) ? arguments.tables(1) : pg::Vector<Oid>();
    pg::Options options = arguments.options(2, stream_options);
    pg::IfTaken if_taken = arguments.if_taken(3, 4);
    pg::lock_name(InvalidOid, name);
    AcceptInvalidationMessages();
    if (std::optional<Stream> old = find_stream(name); old && if_taken == pg::IfTaken::Replace) {
        require_stream_owner(old->view);
        if (is_defined_as(*old, tables, options))
            PG_RETURN_VOID();
        audit::record(fcinfo);
        pg::Options defaults(pg::Json{R"({"publication": null, "resume_window": null})"}.jsonb());
        alter_stream(old->view, tables, defaults.merged_with(options));
    } else if (old) {
        pg::report_taken("stream", name, if_taken == pg::IfTaken::Skip);
    } else {
        audit::record(fcinfo);
        create_stream(name, tables, options);
    }
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_alter_stream) {
    table::require_writable("alter_stream()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    Oid stream = arguments.stream(0);
    if (std::optional<bool> is_paused = arguments.is_paused(3)) {
        if (arguments.has(1) || arguments.has(2))
            arguments.refuse(3, "it comes with other changes",
                             "Commit those first, and then make a call for the status.");
        if (!pg::has_admin_role(pg::AdminRole::Operator))
            require_stream_owner(stream);
        pg::act_for(pg::owner_of(stream), [&] { alter_groups(stream, *is_paused); });
        PG_RETURN_VOID();
    }
    require_stream_owner(stream);
    alter_stream(stream, arguments.has(1) ? std::optional(arguments.tables(1)) : std::nullopt,
                 arguments.options_or_none(2, stream_options));
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_drop_stream) {
    table::require_writable("drop_stream()");
    Arguments arguments(fcinfo);
    if (std::optional<Stream> stream = find_stream(arguments.string(0))) {
        require_stream_owner(stream->view);
        audit::record(fcinfo);
        if (!arguments.has(2))
            refuse_to_drop_backlogs(stream->view, "Let it catch up, or give the stream's name again as confirm.");
        else if (strcmp(arguments.string(2), stream->name()) != 0)
            arguments.refuse(
                2, "it is not the stream's name",
                "Its groups lose what they have yet to read. To confirm it, give the stream's name again.");
        // Before the locks that keep writers out.
        LockRelationOid(stream->view, AccessExclusiveLock);
        forget_stream(stream->view);
        pg::drop_relation(stream->view);
    } else {
        pg::report_missing("stream", arguments.string(0), arguments.flag(1));
    }
    PG_RETURN_VOID();
}

} // namespace trickle::relay
