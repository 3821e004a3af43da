// The SQL functions for contracts and for refreshing a graph.
#include "feed/identity.hpp"
#include "audit/audit.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "table/arguments.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/definition/alter.hpp"
#include "table/immediate/maintenance.hpp"
#include "table/refresh/refresh.hpp"
#include "table/refresh/upstream.hpp"

extern "C" {
#include "utils/json.h"
}

using namespace trickle;
using namespace trickle::table;
using pg::Json;

namespace {

/// In order of OID, each once.
pg::Vector<Oid> roots_argument(const Arguments &arguments, int number) {
    ArrayType *array = DatumGetArrayTypeP(arguments.get(number));
    if (ARR_NDIM(array) != 1 || array_contains_nulls(array))
        arguments.refuse(number, "it is empty, nested or has a null", "List one or more stream tables.");
    pg::Vector<Oid> roots;
    roots.append(std::span(reinterpret_cast<Oid *>(ARR_DATA_PTR(array)), ARR_DIMS(array)[0]));
    roots.sort_distinct();
    for (Oid root : roots)
        pg::require_owner(get_definition(root).table);
    return roots;
}

/// Raises unless the current role owns every member.
Json graph_document(std::span<const Oid> roots, pg::Vector<Compiled *> members) {
    std::ranges::sort(members, {}, [](const Compiled *member) { return member->definition.table; });
    for (const Compiled *member : members)
        pg::require_owner(member->definition.table);
    pg::Vector<Json> entries;
    for (const Compiled *member : members)
        entries.push_back(Json::object({{"stream_table", Json::number(member->definition.table)},
                                        {"contract_digest", Json::hex(contract_of(*member).digest)},
                                        {"upstream", Json::array(member->upstream.span())}}));
    return Json::object({{"contract_version", Json::number(contract_version)},
                         {"roots", Json::array(roots)},
                         {"members", Json::array(entries)}});
}

Json boundary_document(const DataSnapshot &data_snapshot) {
    const core::Frontier &frontier = data_snapshot.frontier;
    const int utc = 0;
    StringInfo snapshot = makeStringInfo();
    appendStringInfo(snapshot, UINT64_FORMAT ":" UINT64_FORMAT ":",
                     frontier.running.empty() ? frontier.xmax : frontier.running[0], frontier.xmax);
    for (const core::Xid &xid : frontier.running)
        appendStringInfo(snapshot, "%s" UINT64_FORMAT, &xid == frontier.running.data() ? "" : ",", xid);
    return Json::object(
        {{"instance_id", Json::string(OidOutputFunctionCall(F_UUID_OUT, feed::instance_id()))},
         {"snapshot", Json::string(snapshot->data)},
         {"own_xid", Json::string(frontier.own_xid ? psprintf(UINT64_FORMAT, frontier.own_xid) : nullptr)},
         {"own_flush", Json::number(static_cast<int64>(frontier.own_flush))},
         {"data_timestamp",
          Json::string(JsonEncodeDateTime(nullptr, TimestampTzGetDatum(data_snapshot.time), TIMESTAMPTZOID, &utc))}});
}

class StrictRefresh final : public Graph {
  public:
    StrictRefresh(std::span<const Oid> graph_roots, Datum expected, bool refuses_full) : expected_(expected) {
        roots = graph_roots;
        forbids_full = refuses_full;
    }

    void check(const pg::Vector<Compiled *> &members) override {
        for (const Compiled *member : members) {
            const Definition &definition = member->definition;
            pg::require_owner(definition.table);
            require_external(definition);
            if (definition.is_suspended)
                ereport(ERROR, errcode(pg::member_suspended),
                        errmsg("stream table \"%s\" is suspended", get_rel_name(definition.table)),
                        errhint("Set its status to ACTIVE: a graph is refreshed whole."));
            pg::lock(pg::Lock::Baseline, definition.table, ExclusiveLock);
        }
        require_digest(expected_, graph_document(roots, members.copy()).digest(), "the graph");
    }

    void begin(const DataSnapshot &data_snapshot) override {
        pg::in_context(context_, [&] {
            id = next_refresh_id();
            boundary_ = boundary_document(data_snapshot);
            boundary_digest = boundary_.digest();
            results_ = {};
        });
    }

    void report(Oid table, const Finished &refresh) override {
        pg::in_context(context_, [&] {
            const Outcome &outcome = refresh.outcome;
            results_.push_back(Json::object(
                {{"stream_table", Json::string(pg::qualified_name(table))},
                 {"oid", Json::number(table)},
                 {"refresh_id", Json::number(outcome.refresh_id)},
                 {"action", Json::string(action_name(outcome.action))},
                 {"reason", Json::string(outcome.reason)},
                 {"rows_inserted", Json::number(outcome.rows.inserted)},
                 {"rows_deleted", Json::number(outcome.rows.deleted)},
                 {"batch_token", refresh.batch_token ? Json::number(*refresh.batch_token) : Json::string(nullptr)}}));
        });
    }

    Datum result(FunctionCallInfo fcinfo) const {
        return pg::result_row(fcinfo, {Int16GetDatum(contract_version), Int64GetDatum(id), expected_, boundary_.jsonb(),
                                       boundary_digest, Json::array(results_).jsonb()});
    }

  private:
    MemoryContext context_ = CurrentMemoryContext;
    Datum expected_;
    Json boundary_ = {};
    pg::Vector<Json> results_;
};

} // namespace

TRICKLE_SQL_FUNCTION(trickle_set_orchestration_mode) {
    enum { stream_table, mode };
    require_writable("set_orchestration_mode()");
    audit::record(fcinfo);
    Arguments arguments(fcinfo);
    Oid table = arguments.own_stream_table(stream_table);
    alter(table, {.is_external = arguments.keyword(mode, orchestration_names) == 1});
    Definition definition = get_definition(table);
    if (definition.is_schedulable() && definition.parsed_schedule().is_timed())
        warn_if_no_scheduler();
    PG_RETURN_VOID();
}

TRICKLE_SQL_FUNCTION(trickle_stream_table_contract) {
    Contract contract = contract_of(compile(Arguments(fcinfo).own_stream_table(0)));
    return pg::result_row(fcinfo, {Int16GetDatum(contract_version), Int64GetDatum(contract.generation), contract.digest,
                                   contract.document.jsonb()});
}

TRICKLE_SQL_FUNCTION(trickle_graph_contract) {
    pg::Vector<Oid> roots = roots_argument(Arguments(fcinfo), 0);
    Json document = graph_document(roots.span(), closure_of(roots.span()));
    return pg::result_row(fcinfo, {Int16GetDatum(contract_version), document.digest(), document.jsonb()});
}

TRICKLE_SQL_FUNCTION(trickle_refresh_graph_strict) {
    enum { roots, expected_graph_digest, full_policy };
    require_writable("refresh_graph_strict()");
    Arguments arguments(fcinfo);
    pg::Vector<Oid> tables = roots_argument(arguments, roots);
    StrictRefresh graph(tables.span(), arguments.get(expected_graph_digest),
                        arguments.keyword(full_policy, std::array{"ALLOW", "ERROR"}) == 1);
    Request request{.table = tables[0], .graph = &graph};
    refresh(request);
    maintain_immediate_tables();
    return graph.result(fcinfo);
}
