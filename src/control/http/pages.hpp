// The files of web/, which are built into the module.
#pragma once

#include <string_view>

namespace trickle::http {

struct Page {
    std::string_view path;
    const char *content_type;
    std::string_view body;
};

/// Null if there is none.
const Page *find_page(std::string_view path);

} // namespace trickle::http
