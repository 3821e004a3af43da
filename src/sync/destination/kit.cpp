// The conformance kit for destinations. It calls a module as a sync would, for a sync and two targets of its own.
#include "pg/conformance.hpp"
#include "pg/session/process.hpp"
#include "relay/arguments.hpp"
#include "relay/control.hpp"
#include "sync/pipeline/batch.hpp"
#include "sync/pipeline/ledger.hpp"
#include "sync/destination/tenancy.hpp"

extern "C" {
#include "foreign/foreign.h"
}

namespace trickle::sync {

namespace {

struct Row {
    uint32 target;
    const char *key;
    const char *value;
};

struct Step {
    TrickleOperation operation;
    Row row;
};

/// One name begins with the other.
constexpr const char *target_names[] = {"trickle_check", "trickle_check_too"};

class Writer {
  public:
    Writer(const Endpoint &endpoint, int64 generation, bool is_staged);

    /// Takes over, and begins with empty targets.
    static Writer seeded(const Endpoint &endpoint, int64 generation, bool is_staged = false);
    void claim(bool starts_afresh);
    void write(const pg::Vector<Step> &steps, bool is_last = true);
    void swap() { link_->swap(seen_.data()); }

    /// Raises unless the targets are empty or the kit's own.
    void require_free() const;
    std::optional<TrickleOccupancy> inspect() const { return link_->inspect(0); }

    const char *checkpoint() const { return seen_.data(); }
    /// These look through a new connection.
    void expect_checkpoint(const char *expected) const;
    void expect_rows(std::span<const Row> rows) const;
    void expect_rows(std::initializer_list<Row> rows) const { expect_rows(std::span(rows)); }

  private:
    TrickleRecord render(const Step &step, TextStore &store) const;
    template <class Read>
    void compare(std::span<const Row> rows, bool heeds_values, Read read) const;

    Endpoint endpoint_;
    Link::Request request_;
    Targets targets_;
    Link *link_;
    Bookmark::Text seen_;
    Bookmark bookmark_;
};

Writer::Writer(const Endpoint &endpoint, int64 generation, bool is_staged)
    : endpoint_(endpoint), request_{"trickle_check", generation, is_staged,
                                    1U << std::countr_zero(endpoint.module->formats), 30'000} {
    for (const char *name : target_names)
        targets_.all.push_back({InvalidOid,
                                psprintf("trickle_check.%s", name),
                                name,
                                true,
                                {"k", "v"},
                                {"text", "text"},
                                true,
                                false,
                                {0}});
    link_ = Link::make(endpoint, request_, targets_);
    link_->read_checkpoint(seen_);
    bookmark_ = Bookmark::parse(seen_.data()).value_or(Bookmark{});
}

Writer Writer::seeded(const Endpoint &endpoint, int64 generation, bool is_staged) {
    Writer writer(endpoint, generation, is_staged);
    writer.claim(true);
    writer.write({{TRICKLE_TRUNCATE, {0}}, {TRICKLE_TRUNCATE, {1}}});
    return writer;
}

void Writer::require_free() const {
    Finding found = Finding::at(*link_);
    // The kit's checkpoints have no database's identity. A module that cannot tell is what the kit is there to try.
    Tenancy tenancy{targets_, 0, !inspect() && !endpoint_.module->scan};
    tenancy.targets.change_tenures(Target::Tenure::New, Target::Tenure::Held);
    tenancy.require_free(*link_, found);
}

void Writer::claim(bool starts_afresh) {
    bookmark_.generation = request_.generation;
    bookmark_.token = pg::next_token(bookmark_.token);
    bookmark_.seed = starts_afresh ? bookmark_.token : bookmark_.seed;
    link_->claim({seen_.data(), bookmark_.text().data(), bookmark_.token, starts_afresh, true});
    seen_ = bookmark_.text();
}

TrickleRecord Writer::render(const Step &step, TextStore &store) const {
    TrickleRecord record{.position = bookmark_.position + 1, .operation = step.operation, .target = step.row.target};
    constexpr Oid types[] = {TEXTOID, TEXTOID};
    Renderer renderer(targets_.all[static_cast<int>(record.target)], types, request_.format);
    const relay::Cell row[] = {{pg::text_or_null(step.row.key).value_or(0), false},
                               {pg::text_or_null(step.row.value).value_or(0), !step.row.value}};
    if (step.operation != TRICKLE_TRUNCATE)
        renderer.add_key(record, row, store);
    if (step.operation < TRICKLE_DELETE)
        renderer.add_row(record, row, store);
    return record;
}

void Writer::write(const pg::Vector<Step> &steps, bool is_last) {
    TextStore store;
    pg::Vector<TrickleRecord> records;
    bookmark_.version = pg::next_token(bookmark_.version);
    for (const Step &step : steps) {
        TrickleRecord &record = records.push_back(render(step, store));
        record.ordinal = bookmark_.version + records.size();
        record.change_id = store.keep(psprintf(INT64_FORMAT ":%d", bookmark_.version, records.size()));
    }
    records.back().flags = is_last ? TRICKLE_RECORD_ENDS_TRANSACTION : 0;
    if (endpoint_.can(TRICKLE_IDEMPOTENT_UPSERTS))
        fold({records.begin(), records.end()}, targets_.all.size());
    bookmark_.position += is_last;
    for (const Rejection &rejection :
         link_->write({records.begin(), records.span().size(), seen_.data(),
                       is_last ? bookmark_.text().data() : nullptr, bookmark_.seed, bookmark_.version}))
        pg::expect(false, psprintf("it rejected a sound record: %s", rejection.message));
    seen_ = is_last ? bookmark_.text() : seen_;
}

void Writer::expect_checkpoint(const char *expected) const {
    Bookmark::Text found;
    pg::expect(Link::make(endpoint_, request_, targets_)->read_checkpoint(found), "it says that a target has gone");
    pg::expect(strcmp(found.data(), expected) == 0,
               psprintf("the checkpoint is \"%s\", and not \"%s\"", found.data(), expected));
}

/// `read(link, ledger, target)` adds the destination's side.
template <class Read>
void Writer::compare(std::span<const Row> rows, bool heeds_values, Read read) const {
    Ledger ledger(targets_, request_.format);
    TextStore store;
    for (const Row &row : rows)
        ledger.add(Ledger::source, render({TRICKLE_INSERT, row}, store), false);
    for (Writer reader(endpoint_, request_.generation, request_.is_staged); const Target &target : targets_.all)
        read(*reader.link_, ledger, targets_.index_of(&target));
    ledger.rewind();
    while (std::optional<Ledger::Line> line = ledger.next())
        if (const char *problem = line->problem(); problem && (heeds_values || !line->source || !line->destination))
            pg::expect(false, psprintf("the row with the id \"%s\" is %s",
                                       endpoint_.fit_to_show(line->record().id.data), problem));
    ledger.end();
}

void Writer::expect_rows(std::span<const Row> rows) const {
    if (!endpoint_.module->scan)
        return;
    compare(rows, true, [&](Link &link, Ledger &ledger, uint32 target) {
        ledger.add_destination(link, targets_.all[static_cast<int>(target)]);
    });
    if (!link_->reads_in_pieces())
        return;
    compare(rows, true, [&](Link &link, Ledger &ledger, uint32 target) {
        TextStore store;
        pg::Vector<TrickleRecord> keys = {render({TRICKLE_DELETE, {target, "absent"}}, store)};
        for (const Row &row : rows)
            if (row.target == target)
                keys.push_back(render({TRICKLE_DELETE, row}, store));
        link.look_up(target, keys.span(), [&](const TrickleRecord &row) { ledger.add_found(target, row); });
    });
    compare(rows, false, [&](Link &link, Ledger &ledger, uint32 target) {
        const char *cursor = "";
        do
            cursor = link.list_keys(target, cursor, [&](const TrickleRecord &row) { ledger.add_found(target, row); });
        while (*cursor != '\0');
    });
}

template <class Work>
void expect_fenced(Work work) {
    ErrorData *error = pg::attempt(work);
    pg::expect(error && error->sqlerrcode == pg::destination_taken, error ? error->message : "it was not fenced");
}

void check_checkpoints(FunctionCallInfo fcinfo, const Endpoint &endpoint, int64 generation) {
    pg::report_test(fcinfo, "a claim and a write move the checkpoint", [&] {
        Writer writer(endpoint, generation, false);
        writer.claim(true);
        writer.expect_checkpoint(writer.checkpoint());
        writer.write({{TRICKLE_TRUNCATE, {0}}});
        writer.expect_checkpoint(writer.checkpoint());
    });
    pg::report_test(fcinfo, "of two claims from one checkpoint, the second is fenced", [&] {
        Writer first(endpoint, generation, false), second(endpoint, generation, false);
        first.claim(false);
        expect_fenced([&] { second.claim(false); });
        first.expect_checkpoint(first.checkpoint());
    });
    pg::report_test(fcinfo, "a stale writer changes nothing", [&] {
        for (Step step :
             {Step{TRICKLE_UPDATE, {0, "a", "stale"}}, {TRICKLE_DELETE, {0, "a"}}, {TRICKLE_TRUNCATE, {0}}}) {
            Writer stale = Writer::seeded(endpoint, generation), fresh(endpoint, generation, false);
            fresh.claim(false);
            fresh.write({{TRICKLE_INSERT, {0, "a", "fresh"}}});
            expect_fenced([&] { stale.write({step}); });
            fresh.expect_checkpoint(fresh.checkpoint());
            fresh.expect_rows({{0, "a", "fresh"}});
        }
    });
    pg::report_test(fcinfo, "a transaction in several batches moves the checkpoint with the last", [&] {
        Writer writer = Writer::seeded(endpoint, generation);
        writer.write({{TRICKLE_INSERT, {0, "a", "1"}}}, false);
        writer.expect_checkpoint(writer.checkpoint());
        if (endpoint.can(TRICKLE_WHOLE_TRANSACTIONS))
            writer.expect_rows({});
        writer.write({{TRICKLE_INSERT, {0, "b", "2"}}});
        writer.expect_checkpoint(writer.checkpoint());
        writer.expect_rows({{0, "a", "1"}, {0, "b", "2"}});
    });
}

void check_rows(FunctionCallInfo fcinfo, const Endpoint &endpoint, int64 generation) {
    pg::report_test(fcinfo, "the last record of a key decides, however often a batch comes", [&] {
        Writer writer = Writer::seeded(endpoint, generation);
        for (int i = 0; i < 2; i++) {
            writer.write({{TRICKLE_INSERT, {0, "a", "1"}},
                          {TRICKLE_INSERT, {0, "b", "1"}},
                          {TRICKLE_UPDATE, {0, "a", "2"}},
                          {TRICKLE_DELETE, {0, "b"}},
                          {TRICKLE_DELETE, {1, "c"}},
                          {TRICKLE_INSERT, {1, "c", nullptr}},
                          {TRICKLE_UPDATE, {1, "a", ""}}});
            writer.expect_rows({{0, "a", "2"}, {1, "c", nullptr}, {1, "a", ""}});
        }
    });
    pg::report_test(fcinfo, "a truncate empties one target, in its place among the records", [&] {
        Writer writer = Writer::seeded(endpoint, generation);
        writer.write(
            {{TRICKLE_INSERT, {0, "a", "1"}}, {TRICKLE_INSERT, {0, "b", "1"}}, {TRICKLE_INSERT, {1, "a", "1"}}});
        writer.write({{TRICKLE_INSERT, {0, "c", "2"}}, {TRICKLE_TRUNCATE, {0}}, {TRICKLE_INSERT, {0, "b", "3"}}});
        writer.expect_rows({{0, "b", "3"}, {1, "a", "1"}});
    });
    pg::report_test(fcinfo, "a target that is written to is seen to have rows, and whose they are", [&] {
        Writer::seeded(endpoint, generation).write({{TRICKLE_INSERT, {0, "a", "1"}}});
        // A destination that cannot hold a checkpoint may hold no rows either.
        if (std::optional<TrickleOccupancy> found = Writer(endpoint, generation, false).inspect())
            pg::expect((found->has_rows || !endpoint.module->read_checkpoint) && found->is_own &&
                           found->other_sync[0] == '\0',
                       "inspect() says otherwise");
    });
    pg::report_test(fcinfo, "text in keys and values stays text", [&] {
        pg::Vector<Step> steps;
        pg::Vector<Row> rows;
        for (const char *text : {"", " ", "a", "A", "a:b", "a%3Ab", "*", "[a]", "{a}", "../..", "a?b#c", "'; --",
                                 "\"}\n{\"", "\\", "\r\n+OK", "NULL", static_cast<const char *>(psprintf("%01000d", 1)),
                                 static_cast<const char *>(psprintf("%01000d", 2))})
            steps.push_back({TRICKLE_INSERT, rows.push_back({0, text, text})});
        Writer writer = Writer::seeded(endpoint, generation);
        writer.write(steps);
        writer.expect_rows(rows.span());
        for (Step &step : steps)
            step.operation = TRICKLE_DELETE;
        writer.write(steps);
        writer.expect_rows({});
    });
}

void check_swap(FunctionCallInfo fcinfo, const Endpoint &endpoint, int64 generation) {
    pg::report_test(fcinfo, "a staged generation is apart until the swap, which fences the old one", [&] {
        Writer old = Writer::seeded(endpoint, generation), staged = Writer::seeded(endpoint, generation + 1, true);
        old.write({{TRICKLE_INSERT, {0, "a", "old"}}, {TRICKLE_INSERT, {1, "b", "old"}}});
        staged.write({{TRICKLE_INSERT, {0, "a", "new"}}, {TRICKLE_INSERT, {0, "c", "new"}}});
        old.expect_rows({{0, "a", "old"}, {1, "b", "old"}});
        staged.swap();
        expect_fenced([&] { old.write({{TRICKLE_UPDATE, {0, "a", "stale"}}}); });
        Writer live(endpoint, generation + 1, false);
        live.expect_checkpoint(staged.checkpoint());
        live.claim(false);
        live.write({{TRICKLE_DELETE, {0, "c"}}});
        live.expect_rows({{0, "a", "new"}});
        live.write({{TRICKLE_DELETE, {0, "a"}}});
    });
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_check_destination) {
    relay::Arguments arguments(fcinfo);
    Endpoint endpoint =
        Endpoint::of(get_foreign_server_oid(NameStr(*DatumGetName(arguments.get(0))), false), GetUserId());
    int64 generation = pg::now() / core::millisecond;
    InitMaterializedSRF(fcinfo, 0);
    // Any other failure is for the tests to report.
    if (ErrorData *error = pg::attempt([&] { Writer(endpoint, generation, false).require_free(); });
        error && error->sqlerrcode == pg::target_in_use)
        ereport(ERROR, errcode(pg::target_in_use),
                errmsg("cannot check server \"%s\": a target of the kit is not empty, or is another's", endpoint.name),
                errhint("The kit needs \"%s\" and \"%s\", and the name of the first for its sync.", target_names[0],
                        target_names[1]));
    check_checkpoints(fcinfo, endpoint, generation);
    check_rows(fcinfo, endpoint, generation);
    if (endpoint.module->swap)
        check_swap(fcinfo, endpoint, generation);
    PG_RETURN_VOID();
}

} // namespace trickle::sync
