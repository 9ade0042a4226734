// Marks the functions that the library offers. All others are hidden.
#pragma once

#define ORTGDN_EXPORT extern "C" __attribute__((visibility("default")))
