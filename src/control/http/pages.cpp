#include "control/http/pages.hpp"

#include <algorithm>

// Defines `name` as the text of a file. The assembler finds it on the compiler's include path.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name that is declared.
#define TRICKLE_EMBED(name, file)                                                                                      \
    extern "C" __attribute__((visibility("hidden"))) const char name[];                                                \
    asm(".pushsection .rodata\n" #name ":\n.incbin \"" file "\"\n.byte 0\n.popsection")
// NOLINTEND(bugprone-macro-parentheses)

TRICKLE_EMBED(trickle_index_html, "control/http/web/index.html");
TRICKLE_EMBED(trickle_dashboard_css, "control/http/web/dashboard.css");
TRICKLE_EMBED(trickle_dashboard_js, "control/http/web/dashboard.js");
TRICKLE_EMBED(trickle_actions_js, "control/http/web/actions.js");
TRICKLE_EMBED(trickle_charts_js, "control/http/web/charts.js");
TRICKLE_EMBED(trickle_details_js, "control/http/web/details.js");
TRICKLE_EMBED(trickle_dom_js, "control/http/web/dom.js");
TRICKLE_EMBED(trickle_graph_js, "control/http/web/graph.js");
TRICKLE_EMBED(trickle_server_js, "control/http/web/server.js");
TRICKLE_EMBED(trickle_client_js, "../client/trickle-live.js");
TRICKLE_EMBED(trickle_client_types, "../client/trickle-live.d.ts");

namespace trickle::http {

const Page *find_page(std::string_view path) {
    constexpr const char *script = "text/javascript; charset=utf-8";
    static const Page pages[] = {{"/", "text/html; charset=utf-8", trickle_index_html},
                                 {"/dashboard.css", "text/css; charset=utf-8", trickle_dashboard_css},
                                 {"/dashboard.js", script, trickle_dashboard_js},
                                 {"/actions.js", script, trickle_actions_js},
                                 {"/charts.js", script, trickle_charts_js},
                                 {"/details.js", script, trickle_details_js},
                                 {"/dom.js", script, trickle_dom_js},
                                 {"/graph.js", script, trickle_graph_js},
                                 {"/server.js", script, trickle_server_js},
                                 {"/trickle-live.js", script, trickle_client_js},
                                 {"/trickle-live.d.ts", "text/plain; charset=utf-8", trickle_client_types}};
    const Page *found = std::ranges::find(pages, path, &Page::path);
    return found == std::end(pages) ? nullptr : found;
}

} // namespace trickle::http
