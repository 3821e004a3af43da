#include "destinations/postgres/store.hpp"

#include "destinations/postgres/statement.hpp"
#include "destinations/text.hpp"

#include <algorithm>
#include <set>

namespace trickle::destination::postgres {

std::string Store::name_of(std::size_t target, bool is_staged) const {
    return is_staged ? "trickle_staged_" + hash_of(host_.sync.name) + "_" + std::to_string(target)
                     : live_name(host_.targets()[target]);
}

std::string Store::oids_of(bool is_staged, const std::string *held) {
    std::string list, own = held ? "," + held->substr(1, held->size() - 2) + "," : "";
    std::set<std::string> seen;
    for (std::size_t i = 0; i < host_.targets().size(); i++) {
        std::string oid = oid_of(client_, name_of(i, is_staged));
        if (host_.targets()[i].is_left_out &&
            (is_staged || oid.empty() || (held && own.find("," + oid + ",") == own.npos)))
            continue;
        if (oid.empty())
            return "";
        if (!seen.insert(oid).second)
            throw Failure("two targets are the table " + name_of(i, is_staged));
        append(list, oid, ",");
    }
    return "{" + list + "}";
}

std::string Store::left_out_oids() {
    std::string list;
    for (const TrickleTarget &target : host_.targets())
        if (std::string oid = target.is_left_out ? oid_of(client_, live_name(target)) : ""; !oid.empty())
            append(list, oid, ",");
    return "{" + list + "}";
}

std::span<const Table> Store::tables() {
    while (tables_.size() < host_.targets().size()) {
        if (host_.targets()[tables_.size()].is_left_out) {
            tables_.emplace_back();
            continue;
        }
        Table table =
            Table::describe(client_, name_of(tables_.size(), host_.sync.is_staged), host_.targets()[tables_.size()]);
        table.has_outside_actions = table.has_actions && client_.run(R"(SELECT FROM pg_catalog.pg_constraint
            WHERE confrelid = $1::text::regclass AND conparentid = 0 AND conrelid <> ALL ($2::text::oid[])
                AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')))",
                                                                     {table.name, oids_of(host_.sync.is_staged)})
                                                                 .rows() > 0;
        if (table.has_actions && std::ranges::any_of(host_.targets(), &TrickleTarget::is_left_out)) {
            Result chains = client_.run(R"(WITH k AS (SELECT conrelid, confrelid FROM pg_catalog.pg_constraint
                    WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
                SELECT FROM k AS near JOIN k AS far ON far.confrelid = near.conrelid AND far.conrelid <> near.conrelid
                WHERE near.confrelid = $1::text::regclass AND near.conrelid = ANY ($2::text::oid[]))",
                                        {table.name, left_out_oids()});
            table.acts_through_left_out = chains.rows() > 0;
        }
        tables_.push_back(std::move(table));
    }
    return tables_;
}

Parameters Store::checkpoint_key(const std::vector<std::string> &more) const {
    Parameters parameters = {host_.sync.name, host_.sync.is_staged ? "t" : "f"};
    parameters.insert(parameters.end(), more.begin(), more.end());
    return parameters;
}

std::string Store::lock_checkpoint(const char *expected) {
    Result row = client_.run(std::string("SELECT tables FROM trickle_checkpoint") + of_this_sync +
                                 " AND checkpoint = $3 FOR UPDATE",
                             checkpoint_key({expected}));
    return row.rows() > 0 ? row.text() : throw Fenced();
}

void Store::run_or_refuse(const std::string &sql) {
    try {
        client_.run(sql);
    } catch (const ServerError &error) {
        error.is_of_data() ? throw Refusal(error.what()) : throw;
    }
}

void Store::run_merge(const std::string &sql) {
    client_.be_patient();
    client_.send("SET LOCAL enable_seqscan = on");
    client_.send("SET LOCAL enable_hashjoin = on");
    run_or_refuse(sql);
    run_or_refuse("SET CONSTRAINTS ALL IMMEDIATE");
}

} // namespace trickle::destination::postgres
