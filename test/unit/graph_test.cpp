// The SQL/PGQ parsers: their limits, and a fuzzer. TRICKLE_FUZZ_SEED and TRICKLE_FUZZ_RUNS vary and lengthen it.
#include "core/graphs/graph_query.hpp"

#include "support.hpp"

#include <random>

namespace trickle::core {
namespace {

constexpr Dialect plain_dialect{[](const char *word) noexcept { return std::string_view(word) == "from"; }};

constexpr std::string_view town = R"sql(CREATE PROPERTY GRAPH town
VERTEX TABLES (
    s.people AS person KEY (id) LABEL person PROPERTIES (id, name, (age + 1) AS "Next") LABEL "a""b" NO PROPERTIES,
    shop AS shop KEY (x, y) LABEL shop PROPERTIES (x AS id, name)
)
EDGE TABLES (
    k AS knows KEY (id) SOURCE KEY ("from") REFERENCES person (id) DESTINATION KEY (b) REFERENCES person (id) LABEL knows PROPERTIES (id, w),
    v AS visits KEY (id) SOURCE KEY (p) REFERENCES person (id) DESTINATION KEY (x, y) REFERENCES shop (x, y) LABEL visits PROPERTIES (w)
))sql";

constexpr std::string_view sample_queries[] = {
    "SELECT * FROM GRAPH_TABLE (town MATCH (a IS person WHERE a.id = $1)-[e IS knows]->{1,3}(b) COLUMNS (b.*, sum(e.w) "
    "AS w)) g",
    "select 1 from t, graph_table (s.town match trail (a:person|shop)<-[e]-(), (a)-(c is !shop & %) where c.name <> "
    "E'\\')' columns (c.id))",
    "FROM GRAPH_TABLE (town MATCH (a)((x)-[k]->(y) WHERE x.id < y.id /* /* ) */ */){,2}(b)->? COLUMNS ($q$)$q$ AS "
    "\"é\", count(k) AS n))",
};

SplicedSql compile(std::string_view query, Arena &arena) {
    Graph graph = parse_graph(town, plain_dialect, arena);
    std::span<GraphTable> calls = find_graph_tables(query, plain_dialect, arena);
    for (GraphTable &call : calls)
        call.graph = &graph;
    return expand_graph_tables(query, calls, plain_dialect, arena);
}

std::string outcome_of(const std::string &pattern) {
    Arena arena;
    return sqlstate_of(
        [&] { compile("SELECT FROM GRAPH_TABLE (town MATCH " + pattern + " COLUMNS (1 AS x))", arena); });
}

std::string repeated(std::string_view piece, int count) {
    std::string all;
    while (count-- > 0)
        all += piece;
    return all;
}

TEST(Graph, PrintsWhatItParses) {
    Arena arena;
    EXPECT_EQ(print_graph(parse_graph(town, plain_dialect, arena), plain_dialect, arena), town);
}

TEST(Graph, ReadsOnlyTheColumnsThatItNeeds) {
    Arena arena;
    EXPECT_EQ(
        compile("TABLE x, GRAPH_TABLE (town MATCH (a WHERE a.id > 1)<-[IS knows]-(a) COLUMNS (a.\"Next\"));", arena)
            .text,
        "TABLE x, LATERAL (\nSELECT a.\"@Next\" AS \"Next\"\n"
        "FROM (SELECT id AS \"#id\", (age + 1) AS \"@Next\", id AS \"@id\" FROM s.people) AS a,\n"
        "     (SELECT b AS \"#b\", \"from\" AS \"#from\" FROM k) AS \"#2\"\n"
        "WHERE \"#2\".\"#from\" = a.\"#id\"\n  AND \"#2\".\"#b\" = a.\"#id\"\n  AND (a.\"@id\" > 1)\n) AS graph_table "
        ";");
}

TEST(Graph, RefusesWhatIsPastALimit) {
    EXPECT_EQ(outcome_of("()-[IS knows]-{8}()"), "");
    EXPECT_EQ(outcome_of("()-[IS knows]-{1,8}()"), "54001");
    EXPECT_EQ(outcome_of("()->{17}()"), "54001");
    EXPECT_EQ(outcome_of("()-[IS knows]->{16}()-[IS knows]->{16}()"), "54001");
    EXPECT_EQ(outcome_of("(IS shop)" + repeated("->?", 30) + "(IS shop)->()"), "54001");
    EXPECT_EQ(outcome_of(repeated("(", 100'000) + "a" + repeated(")", 100'000)), "54001");
    EXPECT_EQ(outcome_of("(IS " + repeated("!", 100'000) + "shop)"), "54001");
    EXPECT_EQ(outcome_of("(a WHERE " + repeated("a.id + ", 5000) + "0)-[IS knows]-{8}()"), "54001");
    EXPECT_EQ(outcome_of(repeated(" ", 2'000'000)), "54000");
}

class Mutator {
  public:
    std::string mutate(std::string_view sample) {
        constexpr std::string_view pieces[] = {"(",         ")",          "[",
                                               "]",         "{",          "}",
                                               ",",         "-",          "->",
                                               "<-",        "'",          "\"",
                                               "$$",        "/*",         "--",
                                               ".",         "*",          "|",
                                               "!",         "\\",         "é",
                                               "\xff",      " a",         " e",
                                               "(a)",       "-[e]-",      "{0,2}",
                                               "?",         "16",         " WHERE ",
                                               " IS ",      " AS ",       " KEY ",
                                               " LABEL ",   "count(",     "max(e.w)",
                                               "DISTINCT ", " COLUMNS (", " FROM GRAPH_TABLE ("};
        std::string text(sample);
        for (auto edits = 1 + dice_() % 3; edits > 0; edits--) {
            std::size_t at = dice_() % (text.size() + 1), size = dice_() % 12;
            switch (dice_() % 4) {
            case 0:
                text.erase(at, size);
                break;
            case 1:
                text.insert(at, text.substr(dice_() % (text.size() + 1), 3 * size));
                break;
            default:
                text.insert(at, pieces[dice_() % std::size(pieces)]);
            }
        }
        return text;
    }

    static int number_from(const char *variable, int otherwise) {
        const char *value = getenv(variable);
        return value ? std::stoi(value) : otherwise;
    }

  private:
    std::mt19937 dice_ = std::mt19937(number_from("TRICKLE_FUZZ_SEED", 1));
};

/// The sanitizers do most of the checking.
template <class Parse>
void fuzz(std::span<const std::string_view> samples, Parse parse) {
    Mutator mutator;
    int runs = Mutator::number_from("TRICKLE_FUZZ_RUNS", 2000), accepted = 0;
    for (int run = 0; run < runs; run++) {
        std::string text = mutator.mutate(samples[run % samples.size()]);
        SCOPED_TRACE(text);
        try {
            parse(text);
            accepted++;
        } catch (const Error &error) {
            ASSERT_THAT(error.position(), testing::AllOf(testing::Ge(1), testing::Le(text.size() + 1))) << error.what();
        }
    }
    EXPECT_GT(accepted, runs / 50);
}

TEST(GraphFuzz, AQueryCompilesToSqlWithItsPlacesOrIsRefusedAtOne) {
    fuzz(sample_queries, [](const std::string &query) {
        Arena arena;
        SplicedSql sql = compile(query, arena);
        for (const Origin &origin : sql.origins)
            ASSERT_EQ(sql.text.substr(origin.at, origin.size), query.substr(origin.source, origin.size));
        EXPECT_LE(sql.source_of(sql.text.size()), query.size());
        EXPECT_TRUE(find_graph_tables(sql.text, plain_dialect, arena).empty());
    });
}

TEST(GraphFuzz, AStatementIsParsedOrIsRefusedAtAPlace) {
    fuzz({&town, 1}, [](const std::string &statement) {
        Arena arena;
        Graph graph = parse_graph(statement, plain_dialect, arena);
        check_labels(graph);
        for (const Element &element : graph.elements)
            EXPECT_TRUE(!element.is_edge ||
                        (graph.element(element.source.vertex.text) && graph.element(element.destination.vertex.text)));
    });
}

} // namespace
} // namespace trickle::core
