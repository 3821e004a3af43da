// A query as a circuit: stages that each store their rows, joined by linear expressions that store nothing.
#pragma once

#include "pg/trees/queries.hpp"
#include "plan/division/division.hpp"

namespace trickle::plan {

struct Stage;

/// One item in a block's FROM list.
struct Input {
    enum class Kind {
        Table,
        Stage,
        /// Immutable functions or VALUES: rows that change only with the other inputs that they refer to.
        Function,
        /// The rows of a select list that has set-returning functions.
        Sets,
        /// A subquery that reads no table, with parameters in the place of the Vars of enclosing queries.
        Subquery,
    };
    Kind kind;
    Oid table = InvalidOid;
    bool with_children = false;
    const plan::Stage *stage = nullptr;
    RangeTblEntry *function = nullptr;
    const Query *subquery = nullptr;
    /// The select list of a Sets input, or the arguments of a subquery.
    List *sets = NIL;
    const char *alias = nullptr;
    /// A lookup is LEFT JOINed to the inputs before it, and at most one of its rows ever matches.
    bool is_lookup = false;
    List *match = NIL;

    /// Whether joining it gives exactly one row for each that there was.
    bool has_one_row() const;
};

/// SELECT outputs FROM inputs WHERE conditions. A Var's `varno` counts the inputs from 1.
struct Block {
    pg::Vector<Input> inputs;
    List *conditions = NIL;
    List *outputs = NIL;

    const Input &input_of(const Var *var) const { return inputs[var->varno - 1]; }
    /// Everything that may hold a Var.
    List *expressions() const;
    /// The columns that the block reads of one input, counted from 0.
    Bitmapset *columns_read(int input) const;
};

/// The UNION ALL of its blocks.
using Linear = pg::Vector<Block>;

/// How a fold keeps track of one value in each group. The numbers are part of stored fingerprints.
enum class Accumulation : int32 {
    Count,
    IntegerSum,
    NumericSum,
    IntervalSum = 4,
    Min,
    Max,
    /// Any one of the values that the group holds now.
    Sample,
    /// The sums of numerics and of their squares.
    Moments,
    FloatSum,
    /// These two give the state that the server's final functions take: of floats, and of points (y, x).
    FloatMoments,
    Regression,
    Bits,
};

/// Which of an accumulator's results is wanted.
enum class Statistic {
    Plain,
    Average,
    PopulationVariance,
    SampleVariance,
    PopulationDeviation,
    SampleDeviation,
    And,
    Or,
    Xor
};

struct Accumulator {
    Accumulation kind;
    /// Which output of the stage's input it takes. Nulls are skipped.
    int argument;
    Oid collation;
    /// If not negative, the output that says how many times each row counts.
    int times = -1;

    bool operator==(const Accumulator &) const = default;
    /// A deletion can leave such a one unsure, so that the group has to be read again.
    bool is_extreme() const { return kind == Accumulation::Min || kind == Accumulation::Max; }
};

struct FoldColumn {
    /// For a key, negative unless equal keys can look different: then it samples the one to show.
    int accumulator;
    Statistic statistic = Statistic::Plain;
    /// If not negative, the count that it is divided by.
    int divisor = -1;

    bool operator==(const FoldColumn &) const = default;
};

/// GROUP BY. The keys are the first outputs of the stage's input, and the first columns of the stage.
struct Fold {
    pg::Vector<SortGroupClause *> keys;
    /// The first one counts the group's rows.
    pg::Vector<Accumulator> accumulators;
    pg::Vector<FoldColumn> columns;
    /// Its columns tell all that its accumulators hold, so the stream table is all that it stores.
    bool is_shown_whole = false;
};

/// Groups that each keep their rows in a tree: in order, and with a count and partial aggregates in each node.
/// The stage's keys are in `fold`. Its columns are those, the results, and a flag that is null in the rows that hold
/// the trees' pages.
struct Tree {
    /// SortGroupClauses that refer to outputs of the stage's input. The outputs after the keys make a tree's entries.
    List *order;
    /// For each key: if equal ones can look different, the output that repeats it in the entries. Else negative.
    pg::Vector<int> shown_keys;

    struct Result {
        enum class Kind { Continuous, Discrete, Mode, Place, Slice, Aggregate };
        Kind kind;
        /// The outputs that it reads, counted from 0.
        pg::Vector<int> arguments = {};
        /// For a percentile: a float, or an array of them.
        const Const *fractions = nullptr;
        /// The places that it shows, from 1.
        int first = 0, last = 0;
        bool is_from_end = false;
        const struct Aggregate *aggregate = nullptr;
        /// Whether that has an ORDER BY.
        bool is_ordered = false;
    };
    pg::Vector<Result> results;
};

/// A query that is evaluated again for just the keys whose rows have changed. It reads one stage, whose first
/// columns are the keys and whose last is their hash. The same holds for its own columns.
struct Keyed {
    pg::Vector<SortGroupClause *> keys;
    /// Its only range table entry is left for the input.
    Query *query;
    /// What it is there for, in a user's words.
    const char *purpose;
    /// Conditions on the query's rows, which its readers would all apply.
    List *filter;
    /// Counted from 1. They are stored as nulls, so that a rank which only filters does not rewrite every row.
    Bitmapset *unread_columns;

    /// If only the first rows of each key can pass the filter, an ordered index finds them.
    struct Top {
        int64 count;
        bool with_ties;
        /// SortGroupClauses that refer to columns of the input.
        List *order;
    };
    std::optional<Top> top;
    /// If not zero, the input's column that says whether a row is small enough for that index.
    int fits_column;
    /// For ranks: its columns, after the keys, as a window stage has them. That is used unless only a top is read.
    const Block *in_order;
};

/// An order of rows within partitions.
struct Ordering {
    /// SortGroupClauses that refer to columns, from 1.
    List *clauses;
    /// So many of the first make the partition.
    int keys;
};

/// How far to one side of a row its functions read: as far as the farthest of these.
struct Reach {
    int64 rows = 0;
    /// Groups of peers past its own. Negative if it does not read its peers as such.
    int64 groups = -1;
    /// A distance in the first column of the ORDER BY.
    struct Range {
        Oid in_range;
        Datum offset;
    };
    pg::Vector<Range> ranges = {};
};

/// Window functions of one PARTITION BY and ORDER BY. The stage's ordering adds what breaks ties, so that each row has
/// a place of its own. Its columns are its input's outputs, then the framed values, then the running ones.
struct Window {
    int inputs;
    /// Rows are peers if they are equal in so many columns of the ordering.
    int peer_columns;
    /// The ordering ends in a hash of the row, whose low bits the stage fills in to tell copies apart.
    bool numbers_copies;
    static constexpr int64 copy_mask = 0xffff'ffff;
    /// The columns that any function reads, counted from 0.
    Bitmapset *arguments;
    pg::Vector<const char *> names;

    /// The server evaluates these, over as many rows as they reach.
    struct Framed {
        WindowClause *clause;
        WindowFunc *function;
    };
    pg::Vector<Framed> framed;
    Reach before, after;

    struct Running {
        /// Its value before the partition's first row.
        Const *initial;
        /// Its value, as an expression of the stage's columns in which the running ones are those of the row before.
        /// Two more follow them: whether the row starts a group of peers, and the number of rows before it.
        Node *step;
        /// Each row shows the value of its last peer.
        bool waits_for_peers;
    };
    pg::Vector<Running> running;
    /// Which of them is rank(), the only one to read that number; else negative.
    int rank = -1;
};

/// The first rows of a subquery for each row of a domain, which is the first input of the stage's one block. Its
/// columns are the domain's outputs, the answer, and two flags. The first is false in a row of nulls that ends an
/// answer with too few rows. The second marks each answer's last row.
struct Nearest {
    /// One block. Its first outputs are the columns that the subquery reads of it, and tell its rows apart.
    Linear domain;
    int outer_columns;
    /// The first outputs of the stage's block tie it to its readers, and are in these of its columns.
    int keys;
    pg::Vector<int> key_columns;
    /// Outputs of the stage's block, counted from 0, and SortGroupClauses that refer to them.
    pg::Vector<int> answer;
    List *order;
    int64 count, offset;

    /// How the answers are found that a change of the subquery's own rows can alter, and what `probes` then returns
    /// first. After that it returns all else that an answer rests on, so that a change in that alone does not cancel.
    enum class Search {
        /// The outer rows themselves, from a join with the stage.
        Join,
        /// The values to look for in the stage's ordering.
        AsOf,
        /// The value that `distance` measures from.
        Distance,
    };
    Search search;
    Linear probes;
    /// The columns of the outer value that the rows are taken from, and of what the subquery sorts by first.
    int point, bound;
    Oid distance;
};

/// WITH RECURSIVE. The stage's input is the first term, and its last two columns say in which round each row came, and
/// how often it occurs.
struct Fixpoint {
    /// Each block reads the stage itself once, and returns a derived row, then those two of its parent.
    Linear step;
    /// For UNION, a clause for each column. Empty for UNION ALL.
    pg::Vector<SortGroupClause *> distinct;
    /// It runs for every value of a domain, on some of which the query would not have started it.
    bool is_correlated;
    /// A column of type trickle.hops, if any. Of equal rows, the one with the fewest is in the result.
    std::optional<int> hops;
};

struct Source {
    Oid table;
    bool with_children;
    Bitmapset *columns;
    /// Those that store its rows, in order of OID. Only the circuit's own list has them.
    pg::Vector<Oid> tables = {};
    /// It holds the rows of a stage that the circuit shares with others (tuning/sharing.hpp).
    bool is_shared = false;
    /// False if only such stages read it.
    bool is_read = true;
};

/// A query that is evaluated whole and compared with its last result.
struct Recompute {
    Query *query;
    /// The construct that has no incremental form.
    const char *cause;
    pg::Vector<Source> sources;
    /// Its result can change with no captured write, so every refresh evaluates it.
    bool is_polled;
};

struct Stage {
    enum class Kind {
        Linear,
        Fold,
        Keyed,
        Fixpoint,
        /// One row that holds an expression of now(). It is evaluated like a recompute stage, but costs nothing.
        Clock,
        Recompute,
        Window,
        Tree,
        Nearest,
    };
    Kind kind;
    /// Its place in the circuit, from 0.
    int number = 0;
    pg::Vector<pg::ColumnType> columns = {};
    pg::Vector<const char *> names = {};
    /// Not for a recompute stage.
    Linear input = {};
    Fold fold = {};
    Keyed keyed = {};
    Tree tree = {};
    Nearest nearest = {};
    Window window = {};
    /// If it has clauses, the stage's rows are indexed in this order.
    Ordering ordering = {};
    Fixpoint fixpoint = {};
    Recompute recompute = {};
    /// If tuning has added it: what for, in a user's words.
    const char *purpose = nullptr;

    /// The blocks of its input, and any others that it evaluates.
    pg::Vector<Block *> blocks() const;
    bool has_one_row() const { return kind == Kind::Clock || (kind == Kind::Fold && fold.keys.empty()); }
    const Stage &keyed_input() const { return *input[0].inputs[0].stage; }
};

/// Output columns, counted from 0, that tell the rows apart. No columns means at most one row.
struct Key {
    pg::Vector<int> columns;
    /// They are never null and always fit in an index.
    bool is_primary;
};

struct Circuit {
    /// The whole query, with its views and policies expanded. Null in the circuit of a shared stage.
    Query *query;
    /// The same as the stages take it, if that differs: with functions inlined, and calls settled.
    Query *rewritten;
    /// Of extensions, as name=value. They must be in force while it runs.
    pg::Vector<const char *> settings;
    /// A stage may have met a word such as 'now', and the stages are not in use.
    bool may_read_clock_words;
    /// Each after its inputs. The last one's rows are the query's.
    pg::Vector<Stage *> stages;
    /// The tables whose changes are needed, by OID; then the shared ones.
    pg::Vector<Source> sources;
    /// Every table and view that the query reads.
    pg::Vector<Oid> relations;
    /// The relations that define the composite types which it uses.
    pg::Vector<Oid> type_relations;
    /// Of pg::PermissionInfo.
    List *permissions;
    std::optional<Key> key;
    /// It may have fewer columns, or be there where that is not. A stream table takes it for its key.
    std::optional<Key> smallest_key;
    bool is_tuned;
    /// Whether tuning has made stages, which stand for no part of the query.
    bool has_tuning_stages;
    /// Only if it is confined to a range of keys: how, and the query for all keys, with its functions inlined.
    Division division;
    Query *undivided;

    /// After a rewrite that has added or replaced stages.
    void relist();
    const Stage &root() const { return *stages.back(); }
    /// The first recompute stage, if any.
    const Stage *recompute_stage() const;
    /// Whether its rows can change with no captured write, and whether that is by clock stages alone.
    bool is_polled() const;
    bool follows_only_the_clock() const;
};

/// Also those on anything else about the connection. A refresh has none that is like the owner's own.
void refuse_policies_on_session_user(const Query *query);
/// Raises if the query would change or lock rows.
void refuse_unless_read_only(const Query *query);

/// The rows whose key, an expression of the query's outputs, is in a range.
struct Confinement {
    Node *key;
    Range range;
};

/// Plans an analyzed SELECT for the current role. It locks the relations that it reads, and writes nothing.
/// With `recompute_cause`, the circuit is one recompute stage whatever the query. `settings` give the custom settings
/// that it reads their values.
Circuit plan_circuit(const Query *analyzed, const char *recompute_cause, std::span<const char *const> settings,
                     const Confinement *confinement = nullptr);

/// Where the last stage only shows a fold, and its columns tell all of that fold's state, makes the two one stage.
/// The circuit's key must be settled.
void merge_last_fold(Circuit &circuit);

/// The session's values of the custom settings that the query or its policies read, as name=value.
pg::Vector<const char *> session_settings_for(const Query *analyzed);

/// Adds the columns to the entry for the table, keeping the entries in order of OID.
void add_source(pg::Vector<Source> &sources, const Source &source);
void add_sources(pg::Vector<Source> &sources, const Stage &reader);

} // namespace trickle::plan
